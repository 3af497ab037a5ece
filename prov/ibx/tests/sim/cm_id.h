// The connection manager. cm_id.cpp has ids, addresses and events, and handshake.cpp connects them.
#pragma once

#include <rdma/rdma_cma.h>

#include <map>

#include "sim/device.h"

namespace ibx::sim {

struct CmId;
struct QueuePair;

// One side's rdma_conn_param, with its own copy of the private data.
struct Offer {
    rdma_conn_param parameters{};
    std::vector<std::byte> private_data;
    uint32_t first_psn = 0;
};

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

    CmId(rdma_event_channel* events, void* owner);
    ~CmId() override;

    void attach(Adapter& adapter);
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
    uint32_t first_psn;
    uint8_t type_of_service = 0;
    Offer peer_offer;

private:
    bool step() override;

    std::list<std::function<void(CmId&)>> tasks_;
};

inline CmId& id_of(rdma_cm_id* id) { return *static_cast<CmId*>(id); }
std::map<uint32_t, CmId*>& every_id();
CmId* find_id(uint32_t number);
Adapter* adapter_with(const sockaddr& address);
CmId* listener_at(const sockaddr& address);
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

} // namespace ibx::sim
