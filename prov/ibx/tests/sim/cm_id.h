// The connection manager. cm_id.cpp has ids, addresses and events, handshake.cpp connects them, and
// sidr.cpp serves those of RDMA_PS_UDP.
#pragma once

#include <rdma/rdma_cma.h>

#include <map>

#include "sim/device.h"

namespace ibx::sim {

constexpr int kRejectedForNoListener = 8;
constexpr Span kResendPeriod = std::chrono::seconds(4);
constexpr Span kResendLimit = std::chrono::seconds(60);

struct CmId;
struct QueuePair;

// One side's rdma_conn_param, with its own copy of the private data.
struct Offer {
    rdma_conn_param parameters{};
    std::vector<std::byte> private_data;
    uint32_t first_psn = 0;
    std::optional<rdma_ud_param> service; // what a reply in RDMA_PS_UDP has in place of the parameters
};

// Nothing if the private data does not fit.
std::optional<Offer> make_offer(const rdma_conn_param& parameters, size_t room);

struct CmId : rdma_cm_id, Actor {
    enum class State {
        idle,
        bound,
        listening,
        resolving,
        address_resolved,
        route_resolved,
        connecting, // the request is sent
        replied,    // the reply waits in the event channel
        requested,  // made by a listener
        accepted,
        established,
        disconnecting,
        closed,
    };

    CmId(rdma_event_channel* events, void* owner, rdma_port_space space);
    ~CmId() override;

    void attach(Adapter& adapter);
    uint16_t pkey_index() const;
    // To the destination, once that is known.
    ibv_ah_attr path() const;
    QueuePair* queue_pair() const; // from rdma_create_qp, or the one named to rdma_connect or rdma_accept
    // Queues an event for the owner.
    void report(rdma_cm_event_type type, int status = 0, const Offer& offer = {}, CmId* listener = nullptr);
    // Runs something in a later step, in order, unless this id is destroyed first.
    void later(std::function<void(CmId&)> task);
    void after(Span wait, std::function<void(CmId&)> task) const;
    // Repeats the attempt each period until it gives true or the limit is over. Without Config::retry_stretch
    // there is only one.
    void keep_trying(Span period, Span limit, const std::function<bool(CmId&)>& attempt,
                     const std::function<void(CmId&)>& give_up);
    // The adapter that it is bound to was removed.
    bool is_dead() const { return verbs && context_of(verbs).dead; }

    uint32_t number = next_number();
    State state = State::idle;
    FetchedEvents fetched;
    bool holds_port = false;
    int backlog_left = 0;
    uint32_t pair_number = 0;
    uint32_t peer_number = 0;
    const Adapter* peer_adapter = nullptr;
    uint32_t first_psn;
    uint8_t type_of_service = 0;
    ibv_sa_path_rec path_record{}; // on InfiniBand, once the route is resolved
    Offer peer_offer;

private:
    bool step() override;

    std::list<std::function<void(CmId&)>> tasks_;
};

inline CmId& id_of(rdma_cm_id* id) { return *static_cast<CmId*>(id); }
std::map<uint32_t, CmId*>& every_id();
CmId* find_id(uint32_t number);
Adapter* adapter_with(const sockaddr& address);
CmId* listener_at(rdma_port_space space, const sockaddr& address);
bool reaches_peers_host(const CmId& id);
// Makes the acceptor's id, and reports the request.
void hand_to_listener(CmId& caller, CmId& listener, const Offer& offer);
// The errno that a call is to fail with, or 0.
int call_error(std::string_view call, const CmId& id, CmId::State needed);

// On InfiniBand the connector's half of the handshake runs inside rdma_get_cm_event, if the id has a queue
// pair from rdma_create_qp. Gives the event.
rdma_cm_event_type finish_connecting(CmId& id);
// An iWARP driver holds on to the id and its queue pair until the connect is answered.
void await_answer(const CmId& id);
// Tells the peer, if there is one, that this id is going away.
void abandon(CmId& id);
// On iWARP a connection ends with its queue pair.
void close_stream_of(uint32_t id_number);

// The calls of these names, for an id in the right state.
namespace sidr {
int connect(CmId& id, const rdma_conn_param* parameters);
int accept(CmId& id, const rdma_conn_param* parameters);
int reject(CmId& id, const void* private_data, uint8_t size);
} // namespace sidr

} // namespace ibx::sim
