#include "link/verbs/adapter.h"

#include <algorithm>

#include "link/verbs/cm/path_cache.h"
#include "memory/memlock.h"
#include "memory/topology.h"
#include "support/failure.h"
#include "support/threads/cancellation.h"

namespace ibx::verbs {
namespace {

constexpr uint32_t kSoftRoceVendor = 0xffffff;
constexpr uint32_t kSoftIwarpVendor = 0x626d74;
constexpr uint32_t kOmniPathVendor = 0x001175; // and TrueScale
constexpr uint32_t kManaVendor = 0x1414;
constexpr uint32_t kIrdmaVendor = 0x8086;
constexpr uint32_t kMaxWrBytes = 1U << 30;
constexpr uint32_t kShortWrBytes = 1U << 20;
constexpr int kFewestCompletions = 256;

// Soft-RoCE's send slots take 512 bytes each, so its QPs get only this many.
constexpr unsigned kFewestSendSlots = 31;

// Every iWARP adapter can send this much inline. Some report a higher limit that they cannot keep.
constexpr uint32_t kIwarpInlineBytes = 48;

// AMD's hosts take ordered writes from an adapter well below its line rate.
bool host_prefers_relaxed_ordering() {
#ifdef __x86_64__
    return __builtin_cpu_is("amd");
#else
    return false;
#endif
}

void forward_event(const AdapterEvent& event, EventInbox& inbox) noexcept try {
    inbox.copies.push_back(event);
    inbox.arrival->signal();
} catch (const std::bad_alloc&) {
    // The copy is lost. A failed queue still shows in its WRs' completions, and the keepalive finds the rest.
}

bool changes_paths(ibv_event_type type) {
    return type == IBV_EVENT_LID_CHANGE || type == IBV_EVENT_PKEY_CHANGE || type == IBV_EVENT_SM_CHANGE ||
           type == IBV_EVENT_CLIENT_REREGISTER;
}

} // namespace

void check_verb(int result, const char* action) {
    if (result == 0) return;
    if (result != -1) errno = std::abs(result);
    fail_from_errno(action);
}

void fail_to_create(const char* queue) {
    const int code = errno ? errno : FI_EOTHER;
    const std::optional<size_t> limit = memlock_limit();
    fail(code, "creating ", queue, ": ", std::strerror(code),
         code == ENOMEM && limit
             ? concat("; the memlock limit of ", *limit / 1024, " KiB may be too low; ", kMemlockRemedy)
             : "");
}

ibv_device_attr query_device(ibv_context* context) {
    ibv_device_attr attributes{};
    check_verb(ibv_query_device(context, &attributes), "querying an adapter");
    return attributes;
}

ibv_port_attr query_port(ibv_context* context, unsigned number) {
    ibv_port_attr attributes{};
    check_verb(ibv_query_port(context, number, &attributes), "querying an adapter's port");
    return attributes;
}

Adapter::Adapter(const Port& port, const Settings& settings)
    : port_(port),
      context_(open_context(AdapterList().named(port.device))),
      attributes_(query_device(context())),
      mlx5_(attributes_.vendor_id == kMellanoxVendor ? mlx5::Library::of(context_->device) : std::nullopt),
      relaxes_ordering_(settings.relaxed_ordering.value_or(host_prefers_relaxed_ordering())),
      cache_(*this, {locate_adapter(port.device, port.interface), settings}, settings) {
    if (attributes_.max_qp_wr < int(kFewestSendSlots) || attributes_.max_cqe < kFewestCompletions ||
        attributes_.max_qp_rd_atom < 1 || attributes_.max_qp_init_rd_atom < 1) {
        fail(FI_EOPNOTSUPP, port.device, " is too small: ibx needs RDMA READ, send queues of ",
             kFewestSendSlots, " entries and completion queues of ", kFewestCompletions);
    }
    // Before Linux 5.12, a fork could take pinned pages away from the parent.
    if (ibv_is_fork_initialized() == IBV_FORK_DISABLED) ibv_fork_init();
    pd_ = share<ibv_dealloc_pd>(checked(ibv_alloc_pd(context()), "allocating a protection domain"), context_);
}

// Nobody may be left to hear of changes to the port.
Adapter::~Adapter() { forget_paths(); }

bool Adapter::is_soft_roce() const { return attributes_.vendor_id == kSoftRoceVendor; }

bool Adapter::is_soft_iwarp() const { return attributes_.vendor_id == kSoftIwarpVendor; }

bool Adapter::ignores_ack_timeout() const { return attributes_.vendor_id == kIrdmaVendor && !is_iwarp(); }

bool Adapter::is_gone() const noexcept {
    ibv_port_attr attributes{};
    const int result = ibv_query_port(context(), port_.number, &attributes);
    return result == EIO || result == ENODEV;
}

// These drivers post by write(), which is a cancellation point; Omni-Path's does so where the kernel has no
// ioctl for it. The others store to a doorbell page.
bool Adapter::posts_by_system_call() const {
    return is_soft_roce() || is_soft_iwarp() || attributes_.vendor_id == kOmniPathVendor;
}

void Adapter::subscribe(EventInbox& inbox) {
    const std::lock_guard lock(events_mutex_);
    inboxes_.push_back(inbox);
}

void Adapter::unsubscribe(EventInbox& inbox) noexcept {
    const std::lock_guard lock(events_mutex_);
    inbox.unlink();
}

std::optional<AdapterEvent> Adapter::next_event(EventInbox& inbox) noexcept {
    const Uncancellable uncancellable;
    const std::lock_guard lock(events_mutex_);
    if (!inbox.copies.empty()) {
        const AdapterEvent copy = inbox.copies.front();
        inbox.copies.pop_front();
        return copy;
    }
    for (ibv_async_event event; ibv_get_async_event(context(), &event) == 0;) {
        const ibv_event_type type = event.event_type;
        const bool of_port = type == IBV_EVENT_PORT_ACTIVE || type == IBV_EVENT_PORT_ERR;
        const bool of_qp = type == IBV_EVENT_QP_FATAL || type == IBV_EVENT_QP_REQ_ERR ||
                           type == IBV_EVENT_QP_ACCESS_ERR || type == IBV_EVENT_QP_LAST_WQE_REACHED;
        const AdapterEvent copy{type, of_qp ? event.element.qp->qp_num : 0, event.element.cq};
        ibv_ack_async_event(&event);
        if (of_port || changes_paths(type)) forget_paths();
        if (of_port && unsigned(event.element.port_num) != port_.number) continue;
        for (EventInbox& other : inboxes_) {
            if (&other != &inbox) forward_event(copy, other);
        }
        return copy;
    }
    return std::nullopt;
}

unsigned Adapter::access_flags(Access access) const {
    unsigned flags = 0;
    if (allows(access, Access::local_write)) flags |= IBV_ACCESS_LOCAL_WRITE;
    if (allows(access, Access::remote_read)) flags |= IBV_ACCESS_REMOTE_READ;
    // On iWARP a READ's response arrives as a write, so its buffer needs remote write access. No peer is ever
    // given the key of such a registration.
    if (allows(access, Access::remote_write) || (is_iwarp() && flags == IBV_ACCESS_LOCAL_WRITE)) {
        flags |= IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE;
    }
    return flags;
}

Registration Adapter::pin_dmabuf(int dmabuf, uint64_t offset, void* start, size_t size,
                                 Access access) noexcept {
    ibv_mr* region = ibv_reg_dmabuf_mr(pd(), offset, size, reinterpret_cast<uintptr_t>(start), dmabuf,
                                       int(access_flags(access)));
    if (!region) return {*this, Pin{.error = errno ? errno : ENOMEM}};
    return {*this, Pin{region, {region->lkey, region->rkey}}};
}

Registrar::Pin Adapter::pin(void* start, size_t size, Access access, uint64_t iova) noexcept {
    const unsigned flags = access_flags(access);
    const auto register_with = [&](unsigned optional) {
        return ibv_reg_mr_iova2(pd(), start, size, iova, flags | optional);
    };
    const bool relaxed = allows(access, Access::relaxed) && relaxes_ordering_;
    ibv_mr* region = register_with(relaxed ? IBV_ACCESS_RELAXED_ORDERING : 0);
    // A driver should ignore an optional flag that it does not know, but some refuse it.
    if (!region && relaxed && (errno == EINVAL || errno == EOPNOTSUPP)) {
        region = register_with(0);
        if (region) relaxes_ordering_ = false;
    }
    if (!region) return {.error = errno ? errno : ENOMEM};
    return {region, {region->lkey, region->rkey}};
}

void Adapter::unpin(void* handle) noexcept {
    const Uncancellable uncancellable;
    ibv_dereg_mr(static_cast<ibv_mr*>(handle));
}

ibv_qp_init_attr Adapter::qp_init_attr(const SendLimits& limits, ibv_cq* queue) {
    return {.send_cq = queue,
            .recv_cq = queue,
            .cap = {.max_send_wr = limits.slots,
                    .max_recv_wr = 1,
                    .max_send_sge = uint32_t(limits.sges),
                    .max_recv_sge = 1,
                    .max_inline_data = limits.inline_bytes},
            .qp_type = IBV_QPT_RC};
}

// MANA grants any size, and then ignores IBV_SEND_INLINE. In Linux 6.12 it has no vendor id, and only its
// message size of 0 gives it away.
uint32_t Adapter::most_inline_bytes(const ibv_port_attr& port) const {
    if (attributes_.vendor_id == kManaVendor || port.max_msg_sz == 0 || port_.device.starts_with("mana"))
        return 0;
    return is_iwarp() ? kIwarpInlineBytes : kMostInlineBytes;
}

// Where the link itself times a path out, only completions show that it works. Short WRs keep them coming.
uint32_t Adapter::most_wr_bytes(const ibv_port_attr& port) const {
    if (port.max_msg_sz == 0) return kShortWrBytes;
    return std::min(port.max_msg_sz, ignores_ack_timeout() ? kShortWrBytes : kMaxWrBytes);
}

SendLimits Adapter::probe_limits(ibv_cq* queue) const {
    const ibv_port_attr port = query_port(context(), port_.number);
    const bool small_queue = is_soft_roce() || attributes_.max_qp_wr < int(kMostSendSlots);
    const int sges = std::min<int>(attributes_.max_sge, kMaxFragments);
    SendLimits limits{.slots = small_queue ? kFewestSendSlots : kMostSendSlots,
                      .inline_bytes = most_inline_bytes(port),
                      .sges = sges,
                      .read_sges = std::clamp(attributes_.max_sge_rd, 1, sges),
                      .bytes = most_wr_bytes(port)};
    for (;; limits.inline_bytes = (limits.inline_bytes - 1) / 16 * 16) {
        ibv_qp_init_attr init_attr = qp_init_attr(limits, queue);
        if (Handle<ibv_qp, ibv_destroy_qp>(ibv_create_qp(pd(), &init_attr))) {
            limits.inline_bytes = std::min(limits.inline_bytes, init_attr.cap.max_inline_data);
            return limits;
        }
        if (limits.inline_bytes == 0) fail_to_create("a queue pair");
    }
}

} // namespace ibx::verbs
