// Connecting and disconnecting. Each message between two ids takes a step of its own.
#include <algorithm>
#include <cstring>

#include "sim/cm_id.h"
#include "sim/queue_pair.h"

using namespace ibx::sim;
using State = CmId::State;

namespace {

constexpr size_t kConnectDataBytes = 56;
constexpr size_t kAcceptDataBytes = 196;
constexpr size_t kRejectDataBytes = 148;
constexpr int kRejectedByConsumer = 28;

bool settle_depth(uint8_t& depth, int most) {
    if (depth == RDMA_MAX_INIT_DEPTH) depth = most;
    if (depth > most) violation("read-depth", "a READ depth is past the adapter's or the peer's limit");
    return depth <= most;
}

// Otherwise the caller does, with rdma_init_qp_attr.
bool moves_queue_pair(const CmId& id) { return id.qp || is_iwarp(); }

// Checks one side's parameters, and gives its queue pair what they decide.
std::optional<Offer> configure(CmId& id, const rdma_conn_param* parameters, size_t room, int most_reads) {
    if (!id.qp && parameters) id.pair_number = parameters->qp_num;
    QueuePair* pair = id.queue_pair();
    if (!pair || !parameters || &pair->adapter() != &adapter_of(id.verbs)) {
        violation("not-simulated", "connecting needs parameters, and a queue pair on the id's adapter");
        return std::nullopt;
    }
    pair->id_number = id.number;
    auto offer = make_offer(*parameters, room);
    if (!offer || !settle_depth(offer->parameters.responder_resources, limits().read_depth) ||
        !settle_depth(offer->parameters.initiator_depth, most_reads)) {
        return std::nullopt;
    }
    offer->parameters.qp_num = pair->qp_num;
    offer->first_psn = id.first_psn;
    if (!moves_queue_pair(id)) return offer;
    pair->initiator_depth = offer->parameters.initiator_depth;
    pair->responder_resources = offer->parameters.responder_resources;
    return offer;
}

void make_ready(const CmId& id) {
    QueuePair* pair = id.queue_pair();
    if (!pair || !moves_queue_pair(id)) return;
    const rdma_conn_param& theirs = id.peer_offer.parameters;
    pair->peer_number = theirs.qp_num;
    pair->sent.first = id.first_psn;
    pair->received.first = id.peer_offer.first_psn;
    pair->rnr_retries = std::min(theirs.rnr_retry_count, kEndlessRetries);
    pair->initiator_depth = std::min(pair->initiator_depth, theirs.responder_resources);
    pair->set_state(IBV_QPS_RTS);
}

void mark_established(CmId& id) {
    id.state = State::established;
    if (QueuePair* pair = id.queue_pair()) pair->established = true;
}

// False when the message cannot get there.
bool tell_peer(const CmId& id, std::function<void(CmId&)> message) {
    CmId* peer = find_id(id.peer_number);
    if (!peer || peer->is_dead() || !reaches_peers_host(id)) return false;
    peer->later(std::move(message));
    return true;
}

bool is_connecting(const CmId& id) { return id.state >= State::connecting && id.state <= State::accepted; }

void fail_to_connect(CmId& id, rdma_cm_event_type event, int status, const Offer& offer = {}) {
    if (!is_connecting(id)) return;
    id.state = State::closed;
    if (id.queue_pair() && moves_queue_pair(id)) id.queue_pair()->set_state(IBV_QPS_ERR);
    id.report(event, status, offer);
}

void on_timeout(CmId& id) { fail_to_connect(id, RDMA_CM_EVENT_UNREACHABLE, -ETIMEDOUT); }

std::function<void(CmId&)> rejection(int reason, const Offer& offer = *make_offer({}, kRejectDataBytes)) {
    return [=](CmId& id) {
        fail_to_connect(id, RDMA_CM_EVENT_REJECTED, is_iwarp() ? -ECONNREFUSED : reason, offer);
    };
}

// Whoever waits for an answer that is lost asks again, until it runs into a timeout.
void answer_peer(const CmId& id, const std::function<void(CmId&)>& message) {
    CmId* peer = find_id(id.peer_number);
    if (!peer || tell_peer(id, message)) return;
    if (!has_timeouts()) return peer->later(on_timeout);
    const auto ask = [message](CmId& waiting) {
        if (!reaches_peers_host(waiting)) return false;
        message(waiting);
        return true;
    };
    peer->after(kResendPeriod, [ask](CmId& waiting) {
        waiting.keep_trying(kResendPeriod, kResendLimit - kResendPeriod, ask, on_timeout);
    });
}

void on_disconnected(CmId& id) {
    if (id.state == State::closed) return;
    id.state = State::closed;
    // On InfiniBand the queue pair goes on working until its own side calls rdma_disconnect.
    if (is_iwarp() && id.queue_pair()) id.queue_pair()->set_state(IBV_QPS_ERR);
    id.report(RDMA_CM_EVENT_DISCONNECTED);
}

void on_ready_to_use(CmId& id) {
    if (id.state != State::accepted) return;
    mark_established(id);
    ++world().counters.connections;
    id.report(RDMA_CM_EVENT_ESTABLISHED);
}

void on_reply(CmId& id, const Offer& offer) {
    if (id.state != State::connecting) return;
    id.peer_offer = offer;
    id.state = State::replied;
    id.report(is_iwarp() ? finish_connecting(id) : RDMA_CM_EVENT_CONNECT_RESPONSE, 0, offer);
}

// False if it is lost.
bool send_reply(CmId& id, const Offer& offer) {
    if (id.state > State::established || tell_peer(id, [offer](CmId& peer) { on_reply(peer, offer); }))
        return true;
    if (!has_timeouts() || !reaches_peers_host(id)) return false;
    id.later(is_iwarp() ? on_disconnected : rejection(kRejectedByConsumer));
    return true;
}

void keep_sending_reply(CmId& id, const Offer& offer) {
    if (send_reply(id, offer)) return;
    const auto give_up = is_iwarp() ? on_disconnected : on_timeout;
    if (!has_timeouts()) {
        answer_peer(id, on_timeout);
        return id.later(give_up);
    }
    if (const CmId* peer = find_id(id.peer_number)) {
        peer->after(kResendLimit, [](CmId& waiting) {
            if (waiting.state == State::connecting) on_timeout(waiting);
        });
    }
    id.keep_trying(
        kResendPeriod, kResendLimit, [offer](CmId& self) { return send_reply(self, offer); }, give_up);
}

void take_request(CmId& id, const Offer& offer) {
    const rdma_addr& route = id.route.addr;
    Adapter* target = adapter_with(route.dst_addr);
    CmId* listener = listener_at(id.ps, route.dst_addr);
    if (!listener) return id.later(rejection(kRejectedForNoListener));
    if (const int reason = world().refusals[target->index]) return id.later(rejection(reason));
    if (listener->backlog_left == 0) return id.later(rejection(kRejectedByConsumer));
    hand_to_listener(id, *listener, offer);
}

bool leads_to_another_host(const CmId& id) {
    const Adapter* target = adapter_with(id.route.addr.dst_addr);
    if (!target || !id.route.path_rec || be16toh(id.route.path_rec->dlid) == target->lid()) return false;
    return std::ranges::count(adapters(), be16toh(id.route.path_rec->dlid), &Adapter::lid) > 0;
}

void keep_sending_request(CmId& id, const Offer& offer) {
    const auto send = [offer](CmId& self) {
        if (self.state != State::connecting) return true;
        if (leads_to_another_host(self)) {
            rejection(kRejectedForNoListener)(self);
            return true;
        }
        if (!reaches_peers_host(self)) return false;
        take_request(self, offer);
        return true;
    };
    id.keep_trying(kResendPeriod, kResendLimit, send, on_timeout);
}

// The peer's acknowledgements are ahead of this on the wire.
void on_disconnect_request(CmId& id) {
    if (QueuePair* pair = id.queue_pair(); pair && !pair->acknowledgements_lost)
        pair->take_acknowledgements();
    on_disconnected(id);
}

void start_disconnecting(CmId& id) {
    if (id.state != State::established && id.state != State::accepted) return;
    id.state = State::disconnecting;
    const CmId* peer = find_id(id.peer_number);
    // A peer that has missed the reply is still asking for one.
    if (!tell_peer(id, on_disconnect_request) && peer && peer->state == State::connecting)
        answer_peer(id, rejection(kRejectedByConsumer));
    id.later(on_disconnected);
    if (!is_iwarp()) id.later([](CmId& self) { self.report(RDMA_CM_EVENT_TIMEWAIT_EXIT); });
}

bool expect_ready(const CmId& id) {
    const bool ready = moves_queue_pair(id) || (id.queue_pair() && id.queue_pair()->state >= IBV_QPS_RTS);
    if (!ready) violation("qp-state", "the peer was told that a queue pair is ready, and it is not");
    return ready;
}

} // namespace

namespace ibx::sim {

// InfiniBand's limits hold for both personalities, but only InfiniBand loses the length.
std::optional<Offer> make_offer(const rdma_conn_param& parameters, size_t room) {
    if (parameters.private_data_len > room) {
        violation("private-data", "only " + std::to_string(room) + " bytes of private data fit");
        return std::nullopt;
    }
    Offer offer{parameters, std::vector<std::byte>(is_iwarp() ? parameters.private_data_len : room)};
    std::copy_n(static_cast<const std::byte*>(parameters.private_data), parameters.private_data_len,
                offer.private_data.begin());
    return offer;
}

bool reaches_peers_host(const CmId& id) {
    const Adapter* target = adapter_with(id.route.addr.dst_addr);
    if (target && id.route.path_rec && be16toh(id.route.path_rec->dlid) != target->lid()) return false;
    return target && !id.is_dead() && adapter_of(id.verbs).reaches(*target);
}

void hand_to_listener(CmId& caller, CmId& listener, const Offer& offer) {
    --listener.backlog_left;
    const rdma_addr& route = caller.route.addr;
    auto* acceptor = new CmId(listener.channel, listener.context, listener.ps);
    acceptor->route.addr.src_storage = route.dst_storage;
    acceptor->route.addr.dst_storage = route.src_storage;
    acceptor->attach(*adapter_with(route.dst_addr));
    acceptor->state = State::requested;
    acceptor->peer_offer = offer;
    acceptor->peer_number = caller.number;
    caller.peer_number = acceptor->number;
    acceptor->report(RDMA_CM_EVENT_CONNECT_REQUEST, 0, offer, &listener);
}

rdma_cm_event_type finish_connecting(CmId& id) {
    if (id.state != State::replied || !id.queue_pair() || id.queue_pair()->state == IBV_QPS_ERR)
        return RDMA_CM_EVENT_CONNECT_ERROR;
    mark_established(id);
    make_ready(id);
    answer_peer(id, on_ready_to_use);
    return RDMA_CM_EVENT_ESTABLISHED;
}

void await_answer(const CmId& id) {
    if (is_iwarp() && id.state == State::connecting) wait_in_teardown();
}

void abandon(CmId& id) {
    if (id.ps == RDMA_PS_UDP) {
        if (id.state == State::requested) sidr::reject(id, nullptr, 0);
        return;
    }
    if (is_connecting(id)) answer_peer(id, rejection(kRejectedByConsumer));
    start_disconnecting(id);
}

void close_stream_of(uint32_t id_number) {
    if (CmId* id = find_id(id_number)) start_disconnecting(*id);
}

} // namespace ibx::sim

int rdma_create_qp(rdma_cm_id* handle, ibv_pd* domain, ibv_qp_init_attr* attributes) {
    const Call call;
    CmId& id = id_of(handle);
    if (id.qp || !domain || domain->context != id.verbs || attributes->qp_type != id.qp_type)
        return fail_with(EINVAL);
    QueuePair* pair = create_queue_pair(__func__, domain, *attributes);
    if (!pair) return -1;
    pair->state = pair->is_datagram() ? IBV_QPS_RTS : IBV_QPS_INIT;
    pair->pkey_index = id.pkey_index();
    pair->qkey = RDMA_UDP_QKEY;
    pair->id_number = id.number;
    id.pair_number = pair->qp_num;
    id.qp = pair;
    id.pd = domain;
    return 0;
}

void rdma_destroy_qp(rdma_cm_id* id) {
    const Call call;
    QueuePair* pair = id_of(id).queue_pair();
    id->qp = nullptr;
    destroy_queue_pair(pair);
}

int rdma_connect(rdma_cm_id* handle, rdma_conn_param* parameters) {
    const Call call;
    write_to_socket();
    CmId& id = id_of(handle);
    if (const int error = call_error(__func__, id, State::route_resolved)) return fail_with(error);
    if (id.ps == RDMA_PS_UDP) return sidr::connect(id, parameters);
    const auto offer = configure(id, parameters, kConnectDataBytes, limits().read_depth);
    if (!offer) return fail_with(EINVAL);
    id.queue_pair()->connector = true;
    id.queue_pair()->type_of_service = id.type_of_service;
    id.queue_pair()->listener_port = ntohs(rdma_get_dst_port(&id));
    id.state = State::connecting;
    id.later([offer](CmId& self) { keep_sending_request(self, *offer); });
    return 0;
}

int rdma_accept(rdma_cm_id* handle, rdma_conn_param* parameters) {
    const Call call;
    write_to_socket();
    CmId& id = id_of(handle);
    if (const int error = call_error(__func__, id, State::requested)) return fail_with(error);
    if (id.ps == RDMA_PS_UDP) return sidr::accept(id, parameters);
    auto offer = configure(id, parameters, kAcceptDataBytes, id.peer_offer.parameters.responder_resources);
    if (offer && world().accept_hook) world().accept_hook(offer->private_data);
    if (!offer || id.queue_pair()->state == IBV_QPS_ERR) return fail_with(EINVAL);
    if (!expect_ready(id)) return fail_with(EINVAL);
    id.queue_pair()->listener_port = ntohs(rdma_get_src_port(&id));
    id.state = State::accepted;
    make_ready(id);
    if (is_iwarp()) on_ready_to_use(id);
    keep_sending_reply(id, *offer);
    return 0;
}

int rdma_init_qp_attr(rdma_cm_id* handle, ibv_qp_attr* attributes, int* mask) {
    const Call call;
    const CmId& id = id_of(handle);
    const ibv_qp_state state = attributes->qp_state;
    const bool knows_peer = id.state >= State::replied && id.state <= State::established;
    const bool is_early = id.state < State::connecting || id.qp_type == IBV_QPT_UD;
    const bool may_ask = knows_peer || (state == IBV_QPS_INIT && id.verbs && is_early);
    if (const int error = call_error(__func__, id, may_ask ? id.state : State::replied))
        return fail_with(error);
    const rdma_conn_param& theirs = id.peer_offer.parameters;
    *mask = attributes_needed_for(id.qp_type, state);
    *attributes = {.qp_state = state,
                   .path_mtu = IBV_MTU_4096,
                   .qkey = RDMA_UDP_QKEY,
                   .rq_psn = id.peer_offer.first_psn,
                   .sq_psn = id.first_psn,
                   .dest_qp_num = theirs.qp_num,
                   .qp_access_flags = knows_peer ? IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE : 0U,
                   .ah_attr = id.path(),
                   .pkey_index = id.pkey_index(),
                   .max_rd_atomic = theirs.responder_resources,
                   .max_dest_rd_atomic = theirs.initiator_depth,
                   .port_num = kPort,
                   .rnr_retry = std::min(theirs.rnr_retry_count, kEndlessRetries)};
    return 0;
}

int rdma_establish(rdma_cm_id* handle) {
    const Call call;
    CmId& id = id_of(handle);
    if (const int error = call_error(__func__, id, State::replied)) return fail_with(error);
    if (id.qp || !expect_ready(id)) return fail_with(EINVAL);
    return finish_connecting(id) == RDMA_CM_EVENT_ESTABLISHED ? 0 : fail_with(EINVAL);
}

int rdma_reject(rdma_cm_id* handle, const void* private_data, uint8_t size) {
    const Call call;
    write_to_socket();
    CmId& id = id_of(handle);
    if (const int error = call_error(__func__, id, State::requested)) return fail_with(error);
    if (id.ps == RDMA_PS_UDP) return sidr::reject(id, private_data, size);
    const auto offer = make_offer({private_data, size}, kRejectDataBytes);
    if (!offer) return fail_with(EINVAL);
    id.state = State::closed;
    answer_peer(id, rejection(kRejectedByConsumer, *offer));
    return 0;
}

int rdma_notify(rdma_cm_id* handle, ibv_event_type event) {
    const Call call;
    CmId& id = id_of(handle);
    if (id.state == State::established) return fail_with(EISCONN);
    if (const int error = call_error(__func__, id, State::accepted)) return fail_with(error);
    if (event != IBV_EVENT_COMM_EST) return fail_with(EINVAL);
    on_ready_to_use(id);
    return 0;
}

int rdma_disconnect(rdma_cm_id* handle) {
    const Call call;
    write_to_socket();
    CmId& id = id_of(handle);
    if (id.ps == RDMA_PS_UDP) return fail_with(EINVAL);
    await_answer(id);
    if (QueuePair* pair = id.queue_pair(); pair && moves_queue_pair(id)) {
        if (is_iwarp()) pair->drain_wire();
        pair->set_state(IBV_QPS_ERR);
    }
    if (id.state < State::accepted) return fail_with(EINVAL);
    start_disconnecting(id);
    return 0;
}
