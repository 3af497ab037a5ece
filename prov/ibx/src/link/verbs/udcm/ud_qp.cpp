#include "link/verbs/udcm/ud_qp.h"

#include <sys/mman.h>

#include <thread>

#include "link/verbs/adapter.h"
#include "memory/memlock.h"
#include "support/failure.h"
#include "support/threads/fork.h"

namespace ibx::verbs::udcm {
namespace {

constexpr size_t kSlotSize = 320;
constexpr size_t kLargestMtu = 4096;
constexpr int kFlushPauses = 20;
constexpr std::chrono::microseconds kFlushPause{500};
static_assert(sizeof(ibv_grh) + Message::kMaxSize <= kSlotSize);

} // namespace

UdQp::UdQp(const Port& port, const TableChoice& choice, const FdSet& watcher, void* note)
    : port_number_(port.number),
      choice_(choice),
      watcher_(watcher),
      context_(open_context(AdapterList().named(port.device))),
      tables_(context_.get(), port_number_, choice) {
    if (const std::string lack = tables_.lack(); !lack.empty())
        fail(FI_EADDRNOTAVAIL, domain_name(port), " ", lack);
    if (tables_.mtu() < IBV_MTU_512)
        fail(FI_EOPNOTSUPP, domain_name(port),
             " needs an MTU of 512 bytes or more to connect without rdma_cm");
    const ibv_device_attr limits = query_device(context_.get());
    send_slots_ = std::min<unsigned>({kMostSends, unsigned(limits.max_qp_wr), unsigned(limits.max_cqe)});
    receive_slots_ =
        std::min<unsigned>({kMostReceives, unsigned(limits.max_qp_wr), unsigned(limits.max_cqe)});

    if (ibv_is_fork_initialized() == IBV_FORK_DISABLED) ibv_fork_init();
    pd_ = share<ibv_dealloc_pd>(checked(ibv_alloc_pd(context_.get()), "allocating a protection domain"),
                                context_);
    buffers_ = Mapping((send_slots_ + receive_slots_) * kSlotSize + kLargestMtu, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS);
    region_.reset(ibv_reg_mr_iova2(pd_.get(), buffers_.data(), buffers_.size(),
                                   reinterpret_cast<uintptr_t>(buffers_.data()), IBV_ACCESS_LOCAL_WRITE));
    if (const int error = errno; !region_) fail(error, explain_pin_failure(error, buffers_.size()));
    channel_.reset(checked(ibv_create_comp_channel(context_.get()), "creating a completion channel"));
    send_cq_.reset(ibv_create_cq(context_.get(), send_slots_, nullptr, nullptr, 0));
    if (send_cq_)
        receive_cq_.reset(ibv_create_cq(context_.get(), receive_slots_, nullptr, channel_.get(), 0));
    if (!receive_cq_) fail_to_create("a completion queue");
    ibv_qp_init_attr init_attr{.send_cq = send_cq_.get(),
                               .recv_cq = receive_cq_.get(),
                               .cap = {.max_send_wr = send_slots_,
                                       .max_recv_wr = receive_slots_,
                                       .max_send_sge = 1,
                                       .max_recv_sge = 2},
                               .qp_type = IBV_QPT_UD,
                               .sq_sig_all = 1};
    qp_.reset(ibv_create_qp(pd_.get(), &init_attr));
    if (!qp_) fail_to_create("a UD queue pair, which connections without rdma_cm need");
    start();
    check_verb(ibv_req_notify_cq(receive_cq_.get(), 0), "arming a completion queue");
    adopt_descriptor(channel_->fd);
    try {
        for (const int fd : {channel_->fd, context_->async_fd, failure_event_.fd()}) watcher_.add(fd, note);
    } catch (...) {
        unwatch();
        throw;
    }
}

UdQp::~UdQp() { unwatch(); }

void UdQp::unwatch() noexcept {
    for (const int fd : {channel_->fd, context_->async_fd, failure_event_.fd()}) watcher_.remove(fd);
    close_in_children(channel_->fd, false);
}

Locator UdQp::locator() const {
    if (tables_.is_roce()) return {qp_->qp_num};
    return {qp_->qp_num, tables_.lid(), tables_.pkey().value};
}

void UdQp::start() {
    ibv_qp_attr attributes{
        .qkey = kQkey, .pkey_index = tables_.pkey().index, .port_num = uint8_t(port_number_)};
    const auto move_to = [&](ibv_qp_state state, int mask) {
        attributes.qp_state = state;
        check_verb(ibv_modify_qp(qp_.get(), &attributes, IBV_QP_STATE | mask), "setting up a UD queue pair");
    };
    move_to(IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY);
    for (uint64_t slot = 0; slot < receive_slots_; ++slot) post_receive(slot);
    if (has_failed_) fail(FI_EIO, "the UD queue pair takes no receives");
    move_to(IBV_QPS_RTR, 0);
    move_to(IBV_QPS_RTS, IBV_QP_SQ_PSN);
}

// What was under way is lost, as any datagram may be.
void UdQp::restart() {
    ibv_qp_attr attributes{.qp_state = IBV_QPS_RESET};
    check_verb(ibv_modify_qp(qp_.get(), &attributes, IBV_QP_STATE), "resetting a UD queue pair");
    for (ibv_cq* queue : {send_cq_.get(), receive_cq_.get()}) {
        ibv_wc stale;
        while (checked(ibv_poll_cq(queue, 1, &stale), "polling a completion queue") > 0) continue;
    }
    in_flight_ = {};
    completed_ = posted_;
    slot_in_hand_.reset();
    has_failed_ = false;
    failure_event_.clear();
    start();
}

void UdQp::note_failure() noexcept {
    if (!std::exchange(has_failed_, true)) failure_event_.signal();
}

// The receive slots come first, then the send slots, and last the room that all long datagrams share.
std::byte* UdQp::buffer(uint64_t slot) const { return buffers_.data() + slot * kSlotSize; }

// A datagram that overran its receive would fail the queue pair, so whatever follows a slot's worth goes to a
// buffer that nobody reads.
void UdQp::post_receive(uint64_t slot) noexcept {
    ibv_sge entries[] = {
        {reinterpret_cast<uintptr_t>(buffer(slot)), kSlotSize, region_->lkey},
        {reinterpret_cast<uintptr_t>(buffer(receive_slots_ + send_slots_)), kLargestMtu, region_->lkey}};
    ibv_recv_wr request{.wr_id = slot, .sg_list = entries, .num_sge = std::size(entries)};
    ibv_recv_wr* refused = nullptr;
    if (ibv_post_recv(qp_.get(), &request, &refused) != 0) note_failure();
}

AddressHandle UdQp::create_address_handle(ibv_ah_attr path) noexcept try {
    ibv_ah* handle = ibv_create_ah(pd_.get(), &path);
    return handle ? share<ibv_destroy_ah>(handle, pd_) : nullptr;
} catch (const std::bad_alloc&) {
    errno = ENOMEM;
    return nullptr;
}

void UdQp::reap_sends() noexcept {
    for (ibv_wc completion; completed_ < posted_;) {
        const int count = ibv_poll_cq(send_cq_.get(), 1, &completion);
        if (count == 0) return;
        if (count < 0 || completion.status != IBV_WC_SUCCESS) return note_failure();
        in_flight_[completed_++ % send_slots_].reset();
    }
}

bool UdQp::send(const Message& message, const AddressHandle& handle, uint32_t qp_num) noexcept {
    if (!has_failed_) reap_sends();
    if (has_failed_ || posted_ - completed_ == send_slots_) return false;
    const uint64_t slot = posted_ % send_slots_;
    std::byte* const bytes = buffer(receive_slots_ + slot);
    ibv_sge entry{reinterpret_cast<uintptr_t>(bytes), uint32_t(message.encode(bytes)), region_->lkey};
    ibv_send_wr request{.sg_list = &entry,
                        .num_sge = 1,
                        .opcode = IBV_WR_SEND,
                        .send_flags = IBV_SEND_SIGNALED,
                        .wr = {.ud = {handle.get(), qp_num, kQkey}}};
    ibv_send_wr* refused = nullptr;
    in_flight_[slot] = handle;
    ++posted_;
    if (ibv_post_send(qp_.get(), &request, &refused) != 0) note_failure();
    return !has_failed_;
}

bool UdQp::flush() noexcept {
    for (int pauses = 0; !has_failed_ && pauses < kFlushPauses; ++pauses) {
        reap_sends();
        if (completed_ == posted_) return true;
        std::this_thread::sleep_for(kFlushPause);
    }
    return false;
}

void UdQp::tend() {
    for (ibv_async_event event; ibv_get_async_event(context_.get(), &event) == 0;) {
        const ibv_event_type type = event.event_type;
        ibv_ack_async_event(&event);
        if (type == IBV_EVENT_DEVICE_FATAL) fail(FI_ENODEV, "the adapter failed or was removed");
        if (type == IBV_EVENT_CQ_ERR) fail(FI_EIO, "a completion queue failed");
        if (type == IBV_EVENT_QP_FATAL) note_failure();
        if (type != IBV_EVENT_PORT_ACTIVE && type != IBV_EVENT_LID_CHANGE && type != IBV_EVENT_PKEY_CHANGE &&
            type != IBV_EVENT_GID_CHANGE) {
            continue;
        }
        const uint16_t pkey_index = tables_.pkey().index;
        tables_ = PortTables(context_.get(), port_number_, choice_);
        if (tables_.pkey().index != pkey_index) note_failure();
    }
    if (has_failed_) restart();
    ibv_cq* queue = nullptr;
    void* unused = nullptr;
    if (ibv_get_cq_event(channel_.get(), &queue, &unused) != 0) return;
    ibv_ack_cq_events(queue, 1);
    check_verb(ibv_req_notify_cq(queue, 0), "arming a completion queue");
}

std::optional<Datagram> UdQp::receive() noexcept {
    if (const std::optional<uint64_t> slot = std::exchange(slot_in_hand_, std::nullopt)) post_receive(*slot);
    ibv_wc completion;
    const int count = has_failed_ ? 0 : ibv_poll_cq(receive_cq_.get(), 1, &completion);
    if (count < 0 || (count > 0 && completion.status != IBV_WC_SUCCESS)) note_failure();
    if (count == 0 || has_failed_) return std::nullopt;
    slot_in_hand_ = completion.wr_id;
    const Bytes whole(buffer(completion.wr_id),
                      std::clamp<size_t>(completion.byte_len, sizeof(ibv_grh), kSlotSize));
    return Datagram{.payload = whole.subspan(sizeof(ibv_grh)),
                    .route_header = whole.first(completion.wc_flags & IBV_WC_GRH ? sizeof(ibv_grh) : 0),
                    .sender = {completion.src_qp, completion.slid},
                    .service_level = completion.sl};
}

} // namespace ibx::verbs::udcm
