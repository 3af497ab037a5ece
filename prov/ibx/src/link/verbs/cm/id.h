#pragma once

#include <rdma/rdma_cma.h>

#include "link/device.h"
#include "link/verbs/wire.h"
#include "support/handles.h"

// What the verbs link asks of a connection manager: event channels and ids, in the terms of librdmacm.
// Nothing here waits for a peer, not even letting go of an id. All of it throws Failure unless it is
// noexcept, and a call that gives false has set errno.
namespace ibx::verbs {

constexpr char kOtherVersion[] =
    "the peer does not speak this version of ibx; install the same release on both";

// The status of a reject, as InfiniBand numbers it.
constexpr int kRejectedForNoListener = 8;
constexpr int kRejectedAsStale = 10;
constexpr int kRejectedByConsumer = 28;

// A request for datagrams is rejected by the event UNREACHABLE, with one of these.
constexpr int kNobodyListens = 1;
constexpr int kServiceRefused = 2;

// What an id is for. One for datagrams only exchanges a request and its answer, and needs no queue pair.
enum class Service : uint8_t { connected, datagram };

// A copy of an event, which has been acknowledged.
struct CmEvent {
    rdma_cm_event_type type;
    int status;
    void* id;                    // as Id::handle(); may be gone by now, unless this is a request
    void* context;               // of the id
    uint8_t responder_resources; // both are from this side's point of view
    uint8_t initiator_depth;
    Handshake handshake;
    Service service;
    // These two are from the accept of a datagram request: where the peer's UD queue pair is.
    ibv_ah_attr path;
    uint32_t qp_num;
};

class EventChannel;
using SharedChannel = std::shared_ptr<EventChannel>;

// One listener, or one end of a connection. It keeps its channel alive.
class Id {
public:
    virtual bool bind(const Address& address) = 0;
    virtual bool listen(int backlog) = 0;
    virtual void set_type_of_service(std::optional<size_t> type_of_service) = 0;

    // Each of these three ends in an event.
    virtual bool resolve_address(const Address& local, const Address& remote) = 0;
    virtual void resolve_route(const Port& port, std::optional<size_t> type_of_service) = 0;
    virtual void connect(rdma_conn_param parameters) = 0;
    // Call with each event of an id that resolves a route.
    virtual void note_event(const CmEvent& /*event*/) noexcept {}
    // Whether the refusal that has just come may be that of another host, at the end of an old path.
    virtual bool doubts_refusal() const noexcept { return false; }
    // Whether the peer is known to hold the request, which rdma_cm never tells.
    virtual bool is_held_by_peer() const noexcept { return false; }
    virtual bool establish() noexcept = 0;

    // For a request. It no longer depends on the listener's channel after move_to().
    virtual void move_to(const SharedChannel& channel, void* context) = 0;
    virtual bool accept(rdma_conn_param parameters) noexcept = 0;
    virtual void reject(const Handshake& handshake) noexcept = 0;

    // As rdma_init_qp_attr: what takes a QP to the state in `attributes`.
    virtual bool qp_attributes(ibv_qp_attr& attributes, int& mask) noexcept = 0;
    virtual void disconnect() noexcept = 0;

    virtual Address local_address() const noexcept = 0;
    virtual Address remote_address() const noexcept = 0;
    virtual std::string_view adapter_name() const noexcept = 0; // empty if it is tied to no adapter
    virtual unsigned port_number() const noexcept = 0;
    virtual bool is_on_iwarp() const noexcept { return false; }
    virtual const void* handle() const noexcept = 0;

    // For a QP whose destruction may block.
    virtual void destroy_with_id(std::shared_ptr<ibv_qp> qp) noexcept = 0;
    // Each is the end of this object. After release(), the channel may still give events for the id, with no
    // context. The other is for an id that has neither listened nor connected, and frees its port at once.
    virtual void release() noexcept = 0;
    virtual void destroy_now() noexcept { release(); }

protected:
    ~Id() = default;
};

struct IdReleaser {
    void operator()(Id* id) const { id->release(); }
};
using CmId = std::unique_ptr<Id, IdReleaser>;

class EventChannel : public std::enable_shared_from_this<EventChannel> {
public:
    virtual ~EventChannel() = default;

    virtual CmId create_id(void* context = nullptr, Service service = Service::connected) = 0;
    // Each request that next() gives must be passed here. If this throws bad_alloc, it has been refused.
    virtual CmId id_of_request(const CmEvent& request) = 0;

    virtual std::optional<CmEvent> next() noexcept = 0;
    virtual int fd() const = 0;
    virtual void report(Statistics& /*statistics*/) const {}
};

} // namespace ibx::verbs
