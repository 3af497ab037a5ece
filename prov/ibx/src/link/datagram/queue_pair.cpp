#include "link/datagram/queue_pair.h"

#include "link/verbs/send_queue.h"
#include "memory/memlock.h"
#include "support/failure.h"
#include "support/threads/cancellation.h"
#include "support/threads/fork.h"

namespace ibx::datagram {
namespace {

constexpr unsigned kMostSendSlots = 128;
constexpr unsigned kFewestSendBuffers = 8;
constexpr int kWeightOfABuffer = 8; // towards the next signal, which then comes before the fewest are used up
constexpr unsigned kFewestReceives = 32;
constexpr unsigned kMostReceives = 2048;
constexpr uint32_t kMostInline = sizeof(Header) + sizeof ShortFrame::bytes;

// The link's own buffers may take half of the memlock limit, and the application needs some too.
unsigned most_receives(const verbs::Adapter& adapter, size_t mtu, unsigned send_slots) {
    const size_t affordable = memlock_limit().value_or(SIZE_MAX) / 4 / (kGrhSize + mtu);
    return std::min<size_t>({kMostReceives, std::max<size_t>(affordable, kFewestReceives),
                             size_t(adapter.attributes().max_qp_wr),
                             adapter.attributes().max_cqe - send_slots});
}

int post_uncancellably(ibv_qp* qp, ibv_send_wr* wr, ibv_send_wr** refused) {
    const Uncancellable uncancellable;
    return ibv_post_send(qp, wr, refused);
}

} // namespace

QueuePair::QueuePair(verbs::Adapter& adapter, uint32_t inline_bytes)
    : paths(adapter.pd()),
      adapter_(adapter),
      mtu_(size_t{128} << verbs::query_port(adapter.context(), adapter.port().number).active_mtu),
      slots_(std::min<unsigned>(kMostSendSlots, adapter.attributes().max_qp_wr)),
      most_buffers_(most_receives(adapter, mtu_, slots_)),
      inline_bytes_(adapter.attributes().max_sge >= 2 ? std::min(inline_bytes, kMostInline) : 0),
      post_(adapter.posts_by_system_call() ? post_uncancellably : adapter.context()->ops.post_send),
      send_buffers_(adapter.cache(), {"send buffers for datagrams", mtu_, kFewestSendBuffers}),
      receive_buffers_(adapter.cache(), {"receive buffers for datagrams", kGrhSize + mtu_, kFewestReceives}),
      busy_(slots_),
      channel_(checked(ibv_create_comp_channel(adapter.context()), "creating a completion channel")),
      cq_(ibv_create_cq(adapter.context(), int(slots_ + most_buffers_), nullptr, channel_.get(), 0)) {
    if (!cq_) verbs::fail_to_create("a completion queue for datagrams");
    ibv_qp_init_attr wanted{.send_cq = cq_.get(),
                            .recv_cq = cq_.get(),
                            .cap = {.max_send_wr = slots_,
                                    .max_recv_wr = most_buffers_,
                                    .max_send_sge = inline_bytes_ > 0 ? 2U : 1U,
                                    .max_recv_sge = 1,
                                    .max_inline_data = inline_bytes_},
                            .qp_type = IBV_QPT_UD};
    qp_.reset(ibv_create_qp(adapter.pd(), &wanted));
    if (!qp_) verbs::fail_to_create("a queue pair for datagrams");
    verbs::adopt_descriptor(fd());
    wr_ = {.wr_id = verbs::id_of(0), .sg_list = sges_, .opcode = IBV_WR_SEND, .send_flags = IBV_SEND_INLINE};
    sges_[0].length = sizeof(Header);
    short_.wr = wr_;
    short_.wr.sg_list = &short_.sge;
    short_.wr.num_sge = 1;
    short_.sge.addr = reinterpret_cast<uintptr_t>(&short_.header);
    until_signal_ = std::min<int>(kSignalInterval, slots_);
}

// The queue pair goes first, as its WRs name the AHs and the buffers.
QueuePair::~QueuePair() { close_in_children(fd(), false); }

void QueuePair::start(ibv_qp_attr attributes) {
    if (pkey_index_ == attributes.pkey_index) return;
    if (pkey_index_) fail(FI_EOPNOTSUPP, "its queue pair for datagrams is in another partition");
    const auto move_to = [&](ibv_qp_state state, int mask) {
        attributes.qp_state = state;
        verbs::check_verb(ibv_modify_qp(qp_.get(), &attributes, IBV_QP_STATE | mask),
                          "setting up a queue pair for datagrams");
    };
    unreadable_ = true; // for good, if a step fails
    move_to(IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY);
    move_to(IBV_QPS_RTR, 0);
    move_to(IBV_QPS_RTS, IBV_QP_SQ_PSN);
    unreadable_ = false;
    pkey_index_ = attributes.pkey_index;
    wr_.wr.ud.remote_qkey = short_.wr.wr.ud.remote_qkey = attributes.qkey;
}

// Spent buffers may hold frames that are still being read, so these are posted by themselves.
void QueuePair::grow_to(size_t buffers) noexcept {
    verbs::ReceiveChain fresh;
    while (receives_.size() < std::min<size_t>(buffers, most_buffers_)) {
        PoolBuffer* const memory = receive_buffers_.take();
        if (!memory) break;
        try {
            receives_.emplace_back().adopt(*memory, kGrhSize + mtu_);
        } catch (const std::bad_alloc&) {
            receive_buffers_.give(memory);
            break;
        }
        fresh.push(receives_.back());
    }
    fresh.post(qp_.get());
    while (fresh.size() > 0) spent_.push(fresh.pop());
}

[[gnu::noinline]] bool QueuePair::take_buffer() noexcept { return (next_buffer_ = send_buffers_.take()); }

[[gnu::noinline]] bool QueuePair::send_slow(const Header& header, Bytes payload) noexcept {
    ibv_send_wr wr = wr_;
    ibv_sge sges[2] = {{reinterpret_cast<uintptr_t>(&header), sizeof header},
                       {reinterpret_cast<uintptr_t>(payload.data()), uint32_t(payload.size())}};
    wr.sg_list = sges;
    wr.num_sge = 1 + !payload.empty();
    if (const size_t size = sizeof header + payload.size(); size > inline_bytes_) {
        PoolBuffer* const buffer = busy_[posted_ % slots_] = std::exchange(next_buffer_, nullptr);
        std::memcpy(buffer->data, &header, sizeof header);
        std::ranges::copy(payload, buffer->data + sizeof header);
        sges[0] = {reinterpret_cast<uintptr_t>(buffer->data), uint32_t(size), buffer->keys.local};
        wr.num_sge = 1;
        wr.send_flags = 0;
        ++busy_count_;
        until_signal_ -= kWeightOfABuffer;
    }
    if (until_signal_ <= 0) {
        until_signal_ = std::min<int>(kSignalInterval, slots_);
        wr.wr_id = verbs::id_of(posted_);
        wr.send_flags |= IBV_SEND_SIGNALED;
    }
    return post_(qp_.get(), &wr, &refused_) == 0;
}

void QueuePair::on_sent(uint64_t wr) noexcept {
    for (; completed_ < wr && busy_count_ > 0; ++completed_) {
        PoolBuffer*& buffer = busy_[(completed_ + 1) % slots_];
        if (!buffer) continue;
        send_buffers_.give(std::exchange(buffer, nullptr));
        --busy_count_;
    }
    completed_ = std::max(completed_, wr);
    paths.destroy_unused(completed_);
}

ibv_ah_attr QueuePair::path_back(ibv_wc completion) const {
    const Uncancellable uncancellable;
    ibv_ah_attr path{};
    auto* const grh = reinterpret_cast<ibv_grh*>(verbs::buffer_of(completion).memory->data);
    verbs::check_verb(
        ibv_init_ah_from_wc(adapter_.context(), adapter_.port().number, &completion, grh, &path),
        "finding the way back to the peer");
    return path;
}

bool QueuePair::arm() noexcept {
    ibv_cq* cq = nullptr;
    void* context = nullptr;
    while (ibv_get_cq_event(channel_.get(), &cq, &context) == 0) ibv_ack_cq_events(cq, 1);
    return ibv_req_notify_cq(cq_.get(), 0) == 0;
}

bool QueuePair::owns(const verbs::AdapterEvent& event) const {
    return event.type == IBV_EVENT_CQ_ERR ? event.queue == cq_.get() : event.qp_num == number();
}

void QueuePair::report(Statistics& statistics) const {
    send_buffers_.report(statistics);
    receive_buffers_.report(statistics);
}

} // namespace ibx::datagram
