#pragma once

#include <atomic>
#include <deque>
#include <mutex>

#include "link/device.h"
#include "link/verbs/contexts.h"
#include "link/verbs/paths/mlx5/library.h"
#include "memory/registration_cache.h"

// What the links of one verbs Device share: the context, the PD, the registration cache and the asynchronous
// events. Every link gets every event, whichever of them reads it from the adapter.
namespace ibx::verbs {

ibv_device_attr query_device(ibv_context* context);
ibv_port_attr query_port(ibv_context* context, unsigned number);

// Throws the result of a verb that returns an error number, of either sign.
void check_verb(int result, const char* action);

// Throws errno for a QP, CQ or SRQ that could not be created. Adapters pin the memory of their queues, so the
// message names the memlock limit.
[[noreturn]] void fail_to_create(const char* queue);

constexpr unsigned kMostSendSlots = 63;
constexpr size_t kMostInlineBytes = 220; // with its headers, this fills a 256-byte slot on common hardware

// How many work requests (WRs) a send queue holds, and the limits of each.
struct SendLimits {
    unsigned slots;
    uint32_t inline_bytes;
    int sges;
    int read_sges;
    uint32_t bytes;
};

// An asynchronous event, which has been acknowledged.
struct AdapterEvent {
    ibv_event_type type;
    uint32_t qp_num;   // its number, if the event is a queue pair's failure or its last WQE
    const void* queue; // the CQ or the SRQ, if the event is about one
};

// One link's share of an adapter's events. Whichever link reads an event passes a copy to the others.
struct EventInbox : Hook<> {
    std::deque<AdapterEvent> copies;
    EventFd* arrival; // is signalled with each
};

// One port of an adapter. Any thread may use it.
class Adapter final : public Registrar {
public:
    Adapter(const Port& port, const Settings& settings);
    ~Adapter();

    Pin pin(void* start, size_t size, Access access, uint64_t iova) noexcept override;
    void unpin(void* handle) noexcept override;
    // `start` is the address by which work requests name that offset.
    Registration pin_dmabuf(int dmabuf, uint64_t offset, void* start, size_t size, Access access) noexcept;

    // No attribute gives the inline limit, so this asks for QPs with less and less until one is created.
    SendLimits probe_limits(ibv_cq* queue) const;
    static ibv_qp_init_attr qp_init_attr(const SendLimits& limits, ibv_cq* queue);

    void subscribe(EventInbox& inbox);
    void unsubscribe(EventInbox& inbox) noexcept;
    // Leaves out the events of other ports.
    std::optional<AdapterEvent> next_event(EventInbox& inbox) noexcept;
    int event_fd() const { return context_->async_fd; }

    RegistrationCache& cache() { return cache_; }
    const Port& port() const { return port_; }
    ibv_context* context() const { return context_.get(); }
    ibv_pd* pd() const { return pd_.get(); }
    const std::shared_ptr<ibv_pd>& shared_pd() const { return pd_; }
    const ibv_device_attr& attributes() const { return attributes_; }
    bool is_iwarp() const { return context_->device->transport_type == IBV_TRANSPORT_IWARP; }
    bool is_soft_roce() const;
    bool is_soft_iwarp() const;
    bool is_mlx5() const { return mlx5_.has_value(); }
    const mlx5::Library& mlx5_library() const { return *mlx5_; }
    bool ignores_ack_timeout() const; // irdma on RoCE, which keeps timers of its own
    bool is_gone() const noexcept;    // removed, so that this context is of no more use
    bool posts_by_system_call() const;

private:
    unsigned access_flags(Access access) const;
    uint32_t most_inline_bytes(const ibv_port_attr& port) const;
    uint32_t most_wr_bytes(const ibv_port_attr& port) const;

    Port port_;
    std::shared_ptr<ibv_context> context_;
    ibv_device_attr attributes_;
    std::optional<mlx5::Library> mlx5_;
    std::shared_ptr<ibv_pd> pd_;
    std::atomic<bool> relaxes_ordering_;
    RegistrationCache cache_;
    std::mutex events_mutex_;
    List<EventInbox> inboxes_;
};

} // namespace ibx::verbs
