#pragma once

#include <rdma/rdma_cma.h>

#include "link/device.h"
#include "link/verbs/path_cache.h"
#include "link/verbs/reaper.h"
#include "link/verbs/wire.h"
#include "support/handles.h"

// librdmacm behind owning handles: event channels and ids. Nothing here blocks, not even letting go of an id.
// All of it throws Failure unless it is noexcept.
namespace ibx::verbs {

constexpr char kOtherVersion[] =
    "the peer does not speak this version of ibx; install the same release on both";

// The status of a reject, as InfiniBand numbers it.
constexpr int kRejectedForNoListener = 8;
constexpr int kRejectedAsStale = 10;
constexpr int kRejectedByConsumer = 28;

// What an id is for. One for datagrams only exchanges a request and its answer, and needs no queue pair.
enum class Service : uint8_t { connected, datagram };

// A copy of an event, which has been acknowledged.
struct CmEvent {
    rdma_cm_event_type type;
    int status;
    rdma_cm_id* id;              // may be gone by now, unless this is a request
    void* context;               // of the id
    uint8_t responder_resources; // both are from this side's point of view
    uint8_t initiator_depth;
    Handshake handshake;
    Service service;
    // These two are from the accept of a datagram request: where the peer's UD queue pair is.
    ibv_ah_attr path;
    uint32_t qp_num;
};

class EventChannel {
public:
    EventChannel();
    ~EventChannel();

    std::optional<CmEvent> next() const noexcept;
    rdma_event_channel* get() const { return channel_.get(); }
    int fd() const { return channel_->fd; }

private:
    Handle<rdma_event_channel, rdma_destroy_event_channel> channel_;
};

using SharedChannel = std::shared_ptr<const EventChannel>;

// Owns an id, and keeps its channel alive. Letting go never blocks, so the id lives on for a moment, and its
// channel may still give events for it.
class CmId {
public:
    CmId() = default;
    explicit CmId(const SharedChannel& channel, void* context = nullptr,
                  Service service = Service::connected);
    static CmId of_request(const SharedChannel& channel, rdma_cm_id* id);

    rdma_cm_id* get() const { return held_->id; }
    rdma_cm_id* operator->() const { return get(); }
    explicit operator bool() const { return bool(held_); }

    // False, with errno set, if it fails.
    bool bind(const Address& address) const noexcept;
    // Each of these two ends in an event. The first is false, with errno set, if it fails at once.
    bool resolve_address(const Address& local, const Address& remote) const noexcept;
    void resolve_route(const Port& port, std::optional<size_t> type_of_service);
    // Call with each event of an id that resolves a route.
    void note_event(const CmEvent& event) noexcept;
    void move_to(const SharedChannel& channel);
    void destroy_with_id(std::shared_ptr<ibv_qp> qp) noexcept { held_->qp = std::move(qp); }
    void reset() noexcept { *this = {}; }
    // For an id that has neither listened nor connected, whose destruction cannot block.
    void destroy_now() noexcept { delete held_.release(); }

private:
    Handle<IdResources, reap> held_;
    std::unique_ptr<PathRequest> path_request_;
};

// Empty if the id is tied to no adapter.
std::string_view adapter_name_of(const CmId& id);
void set_type_of_service(rdma_cm_id* id, std::optional<size_t> type_of_service);
void send_reject(rdma_cm_id* id, Bytes greeting, unsigned window = 0) noexcept;
Address local_address_of(rdma_cm_id* id);
Address remote_address_of(rdma_cm_id* id);

} // namespace ibx::verbs
