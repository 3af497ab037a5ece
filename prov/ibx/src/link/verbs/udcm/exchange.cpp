#include "link/verbs/udcm/exchange.h"

#include <cassert>

namespace ibx::verbs::udcm {
namespace {

constexpr Duration kFirstPause = std::chrono::milliseconds(20);
constexpr unsigned kMostDoublings = 6; // to 1.28 s
constexpr unsigned kMostTries = 24;
constexpr unsigned kMostDisconnects = 8;
constexpr Duration kPauseForRoom = std::chrono::milliseconds(1);
constexpr unsigned kMostWaitsForRoom = 100;
constexpr Duration kHeldFor = std::chrono::seconds(3); // after a `pending`, which every repeat earns
constexpr Duration kTimeWait = std::chrono::seconds(10);
constexpr uint32_t kPsnBits = 0xffffff;

// The order in which they can happen.
constexpr rdma_cm_event_type kEventOrder[] = {
    RDMA_CM_EVENT_ADDR_RESOLVED,    RDMA_CM_EVENT_ROUTE_RESOLVED, RDMA_CM_EVENT_CONNECT_REQUEST,
    RDMA_CM_EVENT_CONNECT_RESPONSE, RDMA_CM_EVENT_ESTABLISHED,    RDMA_CM_EVENT_ROUTE_ERROR,
    RDMA_CM_EVENT_UNREACHABLE,      RDMA_CM_EVENT_REJECTED,       RDMA_CM_EVENT_DISCONNECTED};

// With jitter, so that callers who were dropped together do not come back together.
Duration pause_after(unsigned tries) {
    const Duration pause = kFirstPause * (1 << std::min(tries, kMostDoublings));
    return pause / 2 + Duration(random_bits() % pause.count()) / 2;
}

} // namespace

Exchange::Exchange(Transport& transport, Timers<Exchange>& timers, const Message& outline, const Way& way)
    : transport_(transport),
      timer_(timers, *this),
      way_(way),
      own_(outline),
      pkey_index_(transport.tables().pkey().index),
      state_(State::resolving),
      events_(1U << RDMA_CM_EVENT_ADDR_RESOLVED) {
    own_.offer = {.first_psn = uint32_t(random_bits()) & kPsnBits, .mtu = uint8_t(transport.tables().mtu())};
}

Exchange::Exchange(Transport& transport, Timers<Exchange>& timers, const Way& way, const Message& request)
    : Exchange(transport, timers, request.answer(MessageType::reply), way) {
    state_ = State::requested;
    events_ = 1U << RDMA_CM_EVENT_CONNECT_REQUEST;
    peer_offer_ = request.offer;
    peer_handshake_ = request.handshake;
}

// Events

void Exchange::report_to(Inbox& inbox, void* context) noexcept {
    const uint32_t due = events_;
    drop_events();
    inbox_ = &inbox;
    context_ = context;
    for (const rdma_cm_event_type type : kEventOrder) {
        if (due >> type & 1) raise(type, status_);
    }
}

void Exchange::raise(rdma_cm_event_type type, int status) noexcept {
    if (released_) return;
    events_ |= 1U << type;
    status_ = status;
    if (Hook<Reporting>::linked()) return;
    if (inbox_->waiting++ == 0) inbox_->event.signal();
    inbox_->exchanges.push_back(*this);
}

void Exchange::drop_events() noexcept {
    events_ = 0;
    if (!Hook<Reporting>::linked()) return;
    Hook<Reporting>::unlink();
    if (--inbox_->waiting == 0) inbox_->event.clear();
}

CmEvent Exchange::take_event() noexcept {
    assert(events_ != 0);
    const rdma_cm_event_type type =
        *std::ranges::find_if(kEventOrder, [&](rdma_cm_event_type each) { return has_event(each); });
    events_ &= ~(1U << type);
    const int status = events_ == 0 ? status_ : 0;
    if (events_ == 0) drop_events();
    return {.type = type,
            .status = status,
            .id = this,
            .context = context_,
            .responder_resources = peer_offer_.initiator_depth,
            .initiator_depth = peer_offer_.responder_resources,
            .handshake = peer_handshake_,
            .service = own_.service,
            .path = way_.path,
            .qp_num = peer_offer_.qp_num};
}

// Sending

void Exchange::set_own(MessageType type, const rdma_conn_param& parameters) noexcept {
    own_.type = type;
    own_.handshake =
        Handshake({static_cast<const std::byte*>(parameters.private_data), parameters.private_data_len});
    own_.offer.qp_num = parameters.qp_num;
    own_.offer.responder_resources = parameters.responder_resources;
    own_.offer.initiator_depth = parameters.initiator_depth;
    own_.offer.rnr_retry_count = parameters.rnr_retry_count;
}

void Exchange::send_bare(MessageType type) noexcept {
    transport_.send({type, own_.service, own_.from_caller, own_.id, own_.source, own_.destination}, way_);
}

// A caller that has ended needs no record: the manager can answer for it.
void Exchange::enter(State next) noexcept {
    state_ = next;
    tries_ = waits_for_room_ = 0;
    timer_.set(kNever);
    if (next == State::requesting || next == State::accepting || next == State::disconnecting)
        return repeat();
    if (next != State::answered && next != State::ended) return;
    forget_address_handle();
    if (released_ && own_.from_caller) {
        state_ = State::finished;
    } else if (released_) {
        timer_.set(now() + kTimeWait);
    }
}

void Exchange::repeat() noexcept {
    if (tries_ >= (state_ == State::disconnecting ? kMostDisconnects : kMostTries)) return give_up(ETIMEDOUT);
    const Transport::Outcome outcome = transport_.send(own_, way_);
    if (outcome == Transport::Outcome::no_route) return give_up(EHOSTUNREACH);
    // A send queue that stays full is as good as a loss, or its exchanges would never end.
    if (outcome == Transport::Outcome::no_room && waits_for_room_ < kMostWaitsForRoom) {
        ++waits_for_room_;
        return timer_.set(now() + kPauseForRoom);
    }
    transport_.counts.resent += tries_ > 0 && outcome == Transport::Outcome::sent;
    timer_.set(now() + pause_after(tries_++));
}

void Exchange::give_up(int error) noexcept {
    if (state_ != State::disconnecting)
        raise(error == ETIMEDOUT ? RDMA_CM_EVENT_UNREACHABLE : RDMA_CM_EVENT_ROUTE_ERROR, -error);
    state_ = released_ ? State::finished : State::ended;
    timer_.set(kNever);
}

void Exchange::on_timer() noexcept {
    if (state_ != State::answered && state_ != State::ended) return repeat();
    state_ = State::finished;
    timer_.set(kNever);
}

// The owner's calls

void Exchange::connect(const rdma_conn_param& parameters) noexcept {
    assert(state_ == State::resolving);
    set_own(MessageType::request, parameters);
    enter(State::requesting);
}

bool Exchange::accept(const rdma_conn_param& parameters) noexcept {
    if (state_ != State::requested) return false;
    set_own(MessageType::reply, parameters);
    if (own_.service == Service::datagram) send_own();
    enter(own_.service == Service::datagram ? State::answered : State::accepting);
    return true;
}

void Exchange::reject(const Handshake& handshake, uint8_t reason) noexcept {
    if (state_ != State::requested) return;
    own_.type = MessageType::reject;
    own_.handshake = handshake;
    own_.reason = reason;
    send_own();
    enter(State::answered);
}

bool Exchange::establish() noexcept {
    if (state_ != State::replied) return false;
    send_bare(MessageType::ready);
    enter(State::established);
    return true;
}

void Exchange::disconnect() noexcept {
    if (state_ == State::resolving) return enter(State::ended);
    if (state_ == State::requested) return reject({}, kRejectedByConsumer);
    if (state_ > State::established) return;
    own_.type = MessageType::disconnect;
    own_.handshake = {};
    enter(State::disconnecting);
}

void Exchange::release() noexcept {
    drop_events();
    released_ = true;
    if (state_ == State::answered || state_ == State::ended) return enter(state_);
    disconnect();
}

bool Exchange::is_held_by_peer() const noexcept { return state_ == State::requesting && now() < held_until_; }

// The peer gets no access before its limits are known.
bool Exchange::qp_attributes(ibv_qp_attr& attributes, int& mask) const noexcept {
    const bool knows_peer = peer_offer_.mtu != 0;
    const ibv_qp_state wanted = attributes.qp_state;
    if (wanted == IBV_QPS_INIT) {
        attributes.pkey_index = pkey_index_;
        attributes.port_num = way_.path.port_num;
        attributes.qkey = RDMA_UDP_QKEY;
        attributes.qp_access_flags = knows_peer ? IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE : 0;
        mask = IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT |
               (own_.service == Service::datagram ? IBV_QP_QKEY : IBV_QP_ACCESS_FLAGS);
        return true;
    }
    if (!knows_peer || state_ > State::established) return false;
    attributes.ah_attr = way_.path;
    attributes.path_mtu = ibv_mtu(std::min(own_.offer.mtu, peer_offer_.mtu));
    attributes.dest_qp_num = peer_offer_.qp_num;
    attributes.rq_psn = peer_offer_.first_psn;
    attributes.max_dest_rd_atomic = peer_offer_.initiator_depth;
    attributes.sq_psn = own_.offer.first_psn;
    attributes.rnr_retry = peer_offer_.rnr_retry_count;
    attributes.max_rd_atomic = peer_offer_.responder_resources;
    mask = wanted == IBV_QPS_RTR ? IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
                                       IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER
                                 : IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |
                                       IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;
    return true;
}

// The peer's messages

bool Exchange::is_with(const Message& message) const {
    return message.service == own_.service && message.source == own_.destination &&
           message.source.locator().qp_num == way_.qp_num;
}

void Exchange::on_message(const Message& message) noexcept {
    switch (message.type) {
        case MessageType::request:
            return on_request_again();
        case MessageType::pending:
            if (state_ != State::requesting && state_ != State::accepting) return;
            tries_ = std::min<unsigned>(tries_, kMostDoublings);
            held_until_ = now() + kHeldFor;
            return;
        case MessageType::reply:
            return on_reply(message);
        case MessageType::ready:
            if (state_ != State::accepting) return;
            raise(RDMA_CM_EVENT_ESTABLISHED);
            return enter(State::established);
        case MessageType::reject:
            return on_reject(message);
        case MessageType::disconnect:
            return on_disconnect();
        case MessageType::disconnected:
            if (state_ == State::disconnecting) enter(State::ended);
            return;
    }
}

void Exchange::on_request_again() noexcept {
    if (state_ == State::requested) return send_bare(MessageType::pending);
    if (state_ == State::ended) return send_bare(MessageType::disconnect);
    if (state_ != State::accepting && state_ != State::answered) return;
    send_own();
    if (state_ == State::answered) enter(state_); // so that it outlasts the caller's repeats
}

void Exchange::on_reply(const Message& reply) noexcept {
    if (state_ == State::replied) return send_bare(MessageType::pending);
    if (state_ == State::established) return send_bare(MessageType::ready);
    if (state_ != State::requesting) return;
    peer_offer_ = reply.offer;
    peer_handshake_ = reply.handshake;
    const bool is_all = own_.service == Service::datagram;
    raise(is_all ? RDMA_CM_EVENT_ESTABLISHED : RDMA_CM_EVENT_CONNECT_RESPONSE);
    enter(is_all ? State::ended : State::replied);
}

void Exchange::on_reject(const Message& reject) noexcept {
    if (state_ != State::requesting) return;
    peer_handshake_ = reject.handshake;
    if (own_.service == Service::connected) {
        raise(RDMA_CM_EVENT_REJECTED, reject.reason);
    } else {
        raise(RDMA_CM_EVENT_UNREACHABLE,
              reject.reason == kRejectedForNoListener ? kNobodyListens : kServiceRefused);
    }
    enter(State::ended);
}

// A request that its listener has not read is withdrawn unseen.
void Exchange::on_disconnect() noexcept {
    send_bare(MessageType::disconnected);
    if (state_ == State::resolving || state_ >= State::ended) return;
    if (is_unread_request()) {
        drop_events();
        released_ = true;
    } else if (state_ == State::requesting && own_.service == Service::datagram) {
        raise(RDMA_CM_EVENT_UNREACHABLE, kServiceRefused);
    } else if (state_ <= State::established) {
        raise(RDMA_CM_EVENT_DISCONNECTED);
    }
    enter(State::ended);
}

} // namespace ibx::verbs::udcm
