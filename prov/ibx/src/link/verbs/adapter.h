#pragma once

#include <deque>
#include <mutex>

#include "link/device.h"
#include "link/verbs/contexts.h"
#include "memory/registration_cache.h"

namespace ibx::verbs {

ibv_device_attr query_device(ibv_context* context);
ibv_port_attr query_port(ibv_context* context, unsigned number);

// Throws the result of a verb that returns an error number, of either sign.
void check_verb(int result, const char* action);

// Throws errno for a queue that could not be made. Adapters pin their queues.
[[noreturn]] void fail_to_create(const char* queue);

constexpr unsigned kMostSendSlots = 63;
constexpr size_t kMostInlineBytes = 220; // with its headers, this fills a 256-byte slot on common hardware

// How many work requests a send queue holds, and what each may hold.
struct RequestLimits {
    unsigned slots;
    uint32_t inline_bytes;
    int entries;
    int read_entries;
    uint32_t bytes;
};

// An asynchronous event, which has been acknowledged.
struct AdapterEvent {
    ibv_event_type type;
    uint32_t queue_pair; // its number, if the event is a queue pair's failure
    const void* queue;   // the CQ or the SRQ, if the event is about one
};

// One link's share of an adapter's events. Whichever link reads an event passes a copy to the others.
struct EventInbox : Hook<> {
    std::deque<AdapterEvent> copies;
    EventFd* arrival; // is signalled with each
};

// One port of an adapter, with a context, a protection domain and a registration cache of its own. The links
// of several workers may share it.
class Adapter final : public Registrar {
public:
    Adapter(const Port& port, const Settings& settings);

    Pin pin(void* start, size_t size, Access access) noexcept override;
    void unpin(void* handle) noexcept override;

    // No attribute gives the inline limit, so this creates queue pairs until one is granted.
    RequestLimits probe_limits(ibv_cq* queue) const;
    static ibv_qp_init_attr queue_pair_shape(const RequestLimits& limits, ibv_cq* queue);

    void subscribe(EventInbox& inbox);
    void unsubscribe(EventInbox& inbox) noexcept;
    // Leaves out the events of other ports.
    std::optional<AdapterEvent> next_event(EventInbox& inbox) noexcept;
    int event_fd() const { return context_->async_fd; }

    RegistrationCache& cache() { return cache_; }
    const Port& port() const { return port_; }
    ibv_context* context() const { return context_.get(); }
    ibv_pd* domain() const { return domain_.get(); }
    const std::shared_ptr<ibv_pd>& shared_domain() const { return domain_; }
    const ibv_device_attr& attributes() const { return attributes_; }
    bool is_iwarp() const { return context_->device->transport_type == IBV_TRANSPORT_IWARP; }
    bool is_soft_roce() const;
    bool is_software() const; // Soft-RoCE or Soft-iWARP

private:
    Port port_;
    std::shared_ptr<ibv_context> context_;
    ibv_device_attr attributes_;
    std::shared_ptr<ibv_pd> domain_;
    RegistrationCache cache_;
    std::mutex events_mutex_;
    List<EventInbox> inboxes_;
};

} // namespace ibx::verbs
