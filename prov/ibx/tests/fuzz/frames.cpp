// The whole protocol layer, with a peer that sends what it likes while the application posts and probes.
// Every operation must end exactly once, and no byte outside its buffers may be touched.

#include <rdma/fi_domain.h>

#include <deque>

#include "protocol/atomics.h"
#include "protocol/cancel.h"
#include "protocol/receive.h"
#include "protocol/send.h"
#include "scripted_link.h"
#include "session/loss.h"
#include "session/setup/dialling.h"
#include "worker/admission.h"
#include "worker/invariants.h"

namespace ibx {
namespace {

using fuzz::Input;
using fuzz::ScriptedLink;

struct Call {
    std::vector<std::byte> memory;
    bool multiple;
    unsigned endings = 0;
};

Settings small_settings(Input& input) {
    Settings settings = Settings::defaults();
    settings.rendezvous = RendezvousMode(input.take<uint8_t>() % 3);
    settings.unexpected_messages = 4;
    return settings;
}

class Trial {
public:
    explicit Trial(Input& input) : input_(input), domain_({{.device = "shm"}}, small_settings(input), {}) {
        endpoint_->reporter.transmit_queue = &queue_;
        endpoint_->reporter.report_receives_to(&queue_, nullptr);
        region_ = &domain_.regions.add(exposed_.data(), exposed_.size(), FI_REMOTE_READ | FI_REMOTE_WRITE, 1);
        peer_.address = 0;
        endpoint_->peers.routes.make_room_for(0);
        endpoint_->peers.routes.set(0, &peer_);
        dial(peer_);
        link_.deliver(LinkEvent::Kind::up);
        worker_.progress();
    }

    void run() {
        while (!input_.empty() && peer_.state() == PeerState::connected) {
            step();
            worker_.progress();
            check_invariants(worker_);
        }
        fail_operations(peer_, FI_ECONNRESET, "the input is over");
        matcher_.fail_receives(nullptr, FI_ECANCELED, "the input is over");
        count_endings();
        for (const Call& call : calls_) fuzz::expect(call.endings == 1, "an operation ends exactly once");
    }

private:
    void step() {
        switch (input_.take<uint8_t>() % 13) {
            case 0:
                return receive();
            case 1:
                return send();
            case 2:
                return access_memory();
            case 3:
                return fetch_and_add();
            case 4:
                return link_.finish_transfer(
                    std::array{0, 0, FI_EOPNOTSUPP, FI_EACCES}[input_.take<uint8_t>() % 4]);
            case 5:
                link_.room = input_.take<uint8_t>() % 8;
                return link_.deliver(LinkEvent::Kind::writable);
            case 6:
                return close_region();
            case 7:
                return cancel(matcher_,
                              calls_.empty() ? nullptr : &calls_[input_.take<uint8_t>() % calls_.size()]);
            default:
                return send_frame();
        }
    }

    // Small numbers in eight-byte words make up most of a frame, so they take one byte of input each.
    void send_frame() {
        std::vector<uint64_t> words{input_.take<uint64_t>()};
        const auto shape = input_.take<uint8_t>();
        if (shape & 0x80)
            words.front() = (words.front() & 0x0f'07'1f) | uint64_t{peer_.session.flow.acks_received} << 32;
        for (unsigned i = 0; i < shape % 16; ++i) {
            const auto code = input_.take<uint8_t>();
            const uint64_t cookie = uint64_t{1U + (code >> 3 & 1)} << 32 | (1 + code % 8);
            words.push_back(code < 0xc0 ? code : code < 0xe0 ? cookie : input_.take<uint64_t>());
        }
        const Bytes bytes = std::as_bytes(std::span(words));
        frame_ = std::vector(bytes.begin(), bytes.end() - (shape & 0x40 ? input_.take<uint8_t>() % 8 : 0));
        link_.deliver(LinkEvent::Kind::frame, frame_);
    }

    Call& new_call(size_t size, bool multiple = false) {
        return calls_.emplace_back(Call{std::vector<std::byte>(size), multiple});
    }
    size_t any_size() {
        const auto code = input_.take<uint8_t>();
        return code < 0xe0 ? code : (code - 0xe0) * 500;
    }
    static Buffer memory_of(Call& call) { return {call.memory.data(), call.memory.size(), nullptr}; }

    void receive() {
        const auto kind = input_.take<uint8_t>() % 5;
        const uint64_t flags =
            std::array<uint64_t, 5>{FI_TAGGED, FI_MSG, FI_MSG | FI_MULTI_RECV, FI_TAGGED | FI_PEEK,
                                    FI_TAGGED | FI_PEEK | FI_DISCARD}[kind];
        Call& call = new_call(any_size(), flags & FI_MULTI_RECV);
        Operation& receive =
            worker_.operations.take(Role::receive, FI_RECV | FI_COMPLETION | flags, &call, nullptr);
        receive.as_receive().tag = 0;
        receive.as_receive().ignore = flags & FI_TAGGED ? input_.take<uint8_t>() : 0;
        receive.buffer = memory_of(call);
        if (flags & FI_PEEK) return peek(matcher_, receive);
        post_receive(matcher_, receive);
    }

    uint64_t transmit_flags() {
        return FI_COMPLETION | std::array<uint64_t, 4>{0, FI_DELIVERY_COMPLETE, FI_MATCH_COMPLETE,
                                                       FI_FENCE}[input_.take<uint8_t>() % 4];
    }

    void post(bool is_message, auto call) {
        if (post_if_admitted(peer_, is_message, is_message ? calls_.back().memory.size() : 0, call) != 0)
            calls_.pop_back();
    }

    void send() {
        Call& call = new_call(any_size());
        const Message message{FI_SEND | FI_TAGGED | transmit_flags(), 0, 0, &call};
        post(true, [&](Peer& peer) { post_send(peer, memory_of(call), message); });
    }

    void access_memory() {
        Call& call = new_call(any_size());
        const wire::Target target{0, call.memory.size(), 1};
        const uint64_t direction = input_.take<uint8_t>() % 2 ? FI_READ : FI_WRITE;
        const RemoteAccess access{FI_RMA | direction | transmit_flags(), 0, &call, {&target, 1}};
        post(false, [&](Peer& peer) { post_rma(peer, memory_of(call), access); });
    }

    void fetch_and_add() {
        Call& call = new_call(8);
        const wire::Target target{0, 8, 1};
        const RemoteAccess access{FI_ATOMIC | FI_READ | FI_COMPLETION, 0, &call, {&target, 1}};
        post(false, [&](Peer& peer) {
            post_atomic(peer, {access, FI_UINT64, FI_SUM, 8, memory_of(call), {}, memory_of(call)});
        });
    }

    void close_region() {
        if (!region_ || !revoke(worker_.operations, *region_, true)) return;
        domain_.regions.remove(*std::exchange(region_, nullptr));
        exposed_ = std::vector<std::byte>();
    }

    void count_endings() {
        while (!queue_.empty()) {
            CompletionQueue::Entry entry;
            auto* place = reinterpret_cast<std::byte*>(&entry);
            if (queue_.take(place, 1, nullptr) == 0) entry = queue_.take_error().entry;
            auto* call = static_cast<Call*>(entry.op_context);
            if (call && (!call->multiple || (entry.flags & FI_MULTI_RECV))) ++call->endings;
        }
    }

    Input& input_;
    std::deque<Call> calls_;
    std::vector<std::byte> exposed_{160};
    std::vector<std::byte> frame_;
    CompletionQueue queue_{sizeof(CompletionQueue::Entry)};
    Domain domain_;
    Worker worker_{domain_, false};
    ScriptedLink& link_ = *ScriptedLink::current;
    const std::shared_ptr<Endpoint> endpoint_ = worker_.open_endpoint(false);
    Matcher& matcher_ = endpoint_->matcher;
    Peer& peer_ = endpoint_->peers.add(Address(AF_INET, {127, 0, 0, 1}, 7));
    Region* region_;
};

} // namespace

} // namespace ibx

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
    ibx::fuzz::Input input(data, size);
    ibx::Trial(input).run();
    return 0;
}
