#pragma once

#include <gtest/gtest.h>

#include "fuzz/scripted_link.h"
#include "protocol/receive.h"
#include "session/setup/dialling.h"
#include "worker/admission.h"
#include "worker/invariants.h"

namespace ibx {

// An endpoint whose one link is scripted. A test builds state, plays the peer, and inspects the frames that
// leave.
class Scripted : public testing::Test {
protected:
    explicit Scripted(const Settings& settings = Settings::defaults())
        : domain({{.device = "shm"}}, settings, {}) {
        endpoint->reporter.transmit_queue = &queue;
        endpoint->reporter.report_receives_to(&queue, nullptr);
    }
    void TearDown() override { check_invariants(worker); }

    void inject(fi_addr_t to, uint64_t tag) {
        ASSERT_EQ(0, post_if_admitted(peers.route(to), true, 0, [&](Peer& admitted) {
                      post_send(admitted, {}, {FI_SEND | FI_TAGGED | FI_INJECT, tag});
                  }));
    }
    void receive(void* context, uint64_t tag, const Buffer& buffer = {}) {
        Operation& operation =
            worker.operations.take(Role::receive, FI_RECV | FI_TAGGED | FI_COMPLETION, context, nullptr);
        operation.as_receive() = {.tag = tag};
        operation.buffer = buffer;
        post_receive(endpoint->matcher, operation);
    }

    void progress() {
        worker.progress();
        check_invariants(worker);
    }
    void come_up() {
        link.deliver(LinkEvent::Kind::up);
        progress();
    }
    void connect() {
        dial(peer);
        come_up();
    }
    void break_off(int error) {
        link.break_off(error);
        progress();
    }
    // One frame from the peer, made of these parts.
    void hear(const auto&... parts) {
        std::vector<std::byte> frame((sizeof parts + ...));
        FrameWriter writer(frame.data());
        (writer.put(parts), ...);
        link.deliver(LinkEvent::Kind::frame, frame);
        progress();
    }
    template <typename Frame>
    Frame last_said() {
        return FrameReader(link.last_frame()).take<Frame>();
    }

    // The next entry of the queue, which must be a success.
    CompletionQueue::Entry completion() {
        CompletionQueue::Entry entry{};
        auto* place = reinterpret_cast<std::byte*>(&entry);
        EXPECT_EQ(queue.take(place, 1, nullptr), 1U);
        return entry;
    }

    Domain domain;
    Worker worker{domain, false};
    fuzz::ScriptedLink& link = *fuzz::ScriptedLink::current;
    const std::shared_ptr<AddressTable> addresses = std::make_shared<AddressTable>();
    CompletionQueue queue{sizeof(CompletionQueue::Entry)};
    const std::shared_ptr<Endpoint> endpoint = worker.open_endpoint(false);
    PeerTable& peers = endpoint->peers;
    const Address own_name{AF_INET, {192, 0, 2, 1}, 7};
    const fi_addr_t address = addresses->insert(own_name);
    const fi_addr_t alias = addresses->insert(Address(AF_INET, {192, 0, 2, 2}, 7));
    Peer& peer = first_peer();

private:
    Peer& first_peer() {
        peers.addresses = addresses.get();
        return peers.route(address);
    }
};

} // namespace ibx
