#pragma once

#include <rdma/rdma_cma.h>

#include "link/verbs/wire.h"
#include "support/handles.h"

// librdmacm behind owning handles. All of it throws Failure unless it is noexcept.
namespace ibx::verbs {

constexpr char kOtherVersion[] =
    "the peer does not speak this version of ibx; install the same release on both";

// The adapters' contexts, which librdmacm shares within the process.
class Devices {
public:
    Devices();

    // False in a child forked after its parent found an adapter: it has the parent's dead contexts.
    static bool usable() noexcept;

    std::span<ibv_context* const> all() const { return {list_.get(), size_t(count_)}; }
    ibv_context* named(const std::string& name) const;

private:
    int count_ = 0;
    Handle<ibv_context*, rdma_free_devices> list_;
};

// Makes a library's descriptor non-blocking, and keeps it from other programs and from forked children.
void adopt_descriptor(int fd) noexcept;

using CmId = Handle<rdma_cm_id, rdma_destroy_id>;

// A copy of an event, which has been acknowledged.
struct CmEvent {
    rdma_cm_event_type type;
    int status;
    rdma_cm_id* id;
    uint8_t responder_resources; // both are from this side's point of view
    uint8_t initiator_depth;
    Handshake handshake;
};

class EventChannel {
public:
    EventChannel();
    ~EventChannel();

    CmId create_id(void* context = nullptr) const;
    void take_over(rdma_cm_id* id) const;
    std::optional<CmEvent> next() const noexcept;
    int fd() const { return channel_->fd; }

private:
    Handle<rdma_event_channel, rdma_destroy_event_channel> channel_;
};

void set_type_of_service(rdma_cm_id* id, const Settings& settings);
void send_reject(rdma_cm_id* id, Bytes greeting) noexcept;
Address local_address_of(rdma_cm_id* id);
Address remote_address_of(rdma_cm_id* id);

} // namespace ibx::verbs
