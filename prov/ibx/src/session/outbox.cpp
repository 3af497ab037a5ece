#include "session/outbox.h"

#include "protocol/atomics.h"
#include "protocol/cancel.h"
#include "protocol/rendezvous.h"
#include "protocol/rma.h"
#include "protocol/send.h"
#include "session/dialling.h"
#include "session/disconnect.h"
#include "session/peer_table.h"
#include "support/failure.h"

namespace ibx {
namespace {

constexpr ptrdiff_t kAllowance = 256 << 10;

// An honest peer has at most kMaxQueueSize requests out.
constexpr size_t kMostRepliesOwed = 2 * kMaxQueueSize;

[[gnu::always_inline]] inline bool send_bare(Peer& peer, wire::Type type, uint16_t detail = 0) {
    OutgoingFrame frame(peer, sizeof(wire::Header));
    if (!frame) return false;
    frame.put(frame.header(type, 0, detail));
    frame.commit();
    return true;
}

bool send_refusal(Operation& refusal) {
    Session& session = refusal.peer->session;
    const auto refused = static_cast<uint32_t>(refusal.sequence);
    session.ack_to_send = refused - 1;
    if (!send_bare(*refusal.peer, wire::Type::refusal, uint16_t(refusal.status))) return false;
    session.ack_sent = refused;
    session.ack_to_send = --session.refusals_waiting > 0 ? refused : session.delivered;
    finish(refusal);
    return true;
}

// Each sender below gets an operation that is in no list. It returns false if the link ran out of room,
// and otherwise has passed the operation on.
bool send_request(Operation& request) {
    if (request.role == Role::send) return send_message(request);
    Session& session = request.peer->session;
    if (!std::exchange(request.launched, true)) ++session.rma_launched;
    return request.role == Role::atomic ? send_atomic(request) : send_rma(request);
}

// Asked only of the oldest request that is queued.
bool is_held(const Operation& request) {
    Peer& peer = *request.peer;
    Session& session = peer.session;
    if (request.step != Step::begin || request.launched) return false;
    if (request.flags & FI_FENCE) {
        // A message that has completed here may still wait for the peer's software, which RMA would pass.
        const bool awaits_match = request.role == Role::send && (request.flags & FI_MATCH_COMPLETE);
        Flush& flush = session.flush(awaits_match ? wire::FlushLevel::matched : wire::FlushLevel::delivered);
        const bool unflushed = flush.messages_done != session.messages_sent;
        flush.wanted |= unflushed && !flush.out;
        if (unflushed || peer.unfinished > peer.queued) return true;
    }
    return peer.endpoint.ordering != Ordering::basic && session.rma_launched > 0;
}

void queue(Operation& request, bool at_front) {
    Peer& peer = *request.peer;
    if (at_front) {
        peer.requests.push_front(request);
    } else {
        peer.requests.push_back(request);
    }
    ++peer.queued;
    if (request.step == Step::begin) make_cancellable(request);
}

bool send_reply(Operation& operation) {
    if (operation.step == Step::send_refusal) return send_refusal(operation);
    if (operation.step == Step::send_withdrawal) return send_withdrawal(operation);
    return send_bulk_reply(operation);
}

constexpr wire::FlushLevel kFlushLevels[] = {wire::FlushLevel::delivered, wire::FlushLevel::matched};

bool send_flushed(Peer& peer) {
    for (const wire::FlushLevel level : kFlushLevels) {
        Flush& flush = peer.session.flush(level);
        if (!flush.owed || (level == wire::FlushLevel::matched && peer.unexpected > 0)) continue;
        if (!send_bare(peer, wire::Type::flushed, uint16_t(level))) return false;
        flush.owed = false;
    }
    return true;
}

bool send_flush(Peer& peer) {
    for (const wire::FlushLevel level : kFlushLevels) {
        Flush& flush = peer.session.flush(level);
        if (!flush.wanted || flush.out) continue;
        if (!send_bare(peer, wire::Type::flush, uint16_t(level))) return false;
        flush.wanted = false;
        flush.out = true;
        flush.messages_asked = peer.session.messages_sent;
    }
    return true;
}

Flush& flush_named_by(Peer& peer, const wire::Header& header) {
    if (header.detail >= std::size(kFlushLevels)) violation("the level of a flush is unknown");
    return peer.session.flush(wire::FlushLevel(header.detail));
}

bool send_replies(Peer& peer) {
    while (!peer.replies.empty()) {
        Operation& next = peer.replies.pop_front();
        if (send_reply(next)) continue;
        peer.replies.push_front(next);
        return false;
    }
    return true;
}

bool send_pressure(Peer& peer) {
    Session& session = peer.session;
    if (session.pressure_told == session.pressure_to_tell) return true;
    if (!send_bare(peer, wire::Type::pressure, uint16_t(session.pressure_to_tell))) return false;
    session.pressure_told = session.pressure_to_tell;
    return true;
}

bool send_requests(Peer& peer) {
    if (peer.session.awaits_tally) return false;
    while (!peer.requests.empty()) {
        if (peer.session.agreed_to_part || peer.state != PeerState::connected) return false;
        if (is_held(peer.requests.front())) {
            peer.connection->drained(); // hurries the quiet transfers that it waits for
            return false;
        }
        if (!peer.endpoint.has_room_for_reports()) return false; // until the next sweep
        Operation& next = peer.requests.pop_front();
        --peer.queued;
        peer.endpoint.cancellable.remove(next);
        if (send_request(next)) continue;
        queue(next, true);
        return false;
    }
    return true;
}

bool send_ack(Peer& peer) {
    return peer.session.ack_sent == peer.session.ack_to_send || send_bare(peer, wire::Type::ack);
}

bool send_parting(Peer& peer) {
    consider_parting(peer);
    std::optional<wire::Parting>& word = peer.session.parting_to_tell;
    if (word && send_bare(peer, wire::Type::parting, uint16_t(*word))) word.reset();
    return !word;
}

size_t express_limit(const Peer& peer) {
    const Session& session = peer.session;
    if (peer.state != PeerState::connected || session.agreed_to_part) return 0;
    if (peer.endpoint.ordering != Ordering::basic || peer.endpoint.reports_requests_in_order) return 0;
    if (session.pressure_heard == wire::Pressure::refuse_sends) return 0;
    return std::min(eager_limit(peer), peer.connection->traits.stream_frame - sizeof(wire::Envelope)) + 1;
}

bool has_room(const Peer& peer, bool is_message) {
    if (is_message && peer.session.pressure_heard == wire::Pressure::refuse_sends) return false;
    return peer.queued + peer.session.rma_launched < peer.endpoint.queue_size;
}

// A caller that was refused may be asleep with no completion to come, as when all that it posted were
// injects.
void announce_room(Peer& peer) {
    if (!has_room(peer, peer.refused == Peer::Refused::message)) return;
    peer.refused = Peer::Refused::nothing;
    CompletionQueue* queue = peer.endpoint.transmit_queue;
    if (queue && queue->wakeup) queue->wakeup->signal_and_remember();
}

[[gnu::noinline]] Peer* admit_after_poll(Peer& addressed, bool is_message) {
    Endpoint& endpoint = addressed.endpoint;
    const fi_addr_t address = addressed.address;
    addressed.allowance = kAllowance;
    endpoint.engine.poll();
    Peer& peer = route(endpoint, address);
    if (endpoint.connected_type && peer.state != PeerState::connected) {
        fail(FI_ENOTCONN, "the endpoint is not connected; send between FI_CONNECTED and FI_SHUTDOWN");
    }
    if (!endpoint.has_room_for_reports()) throw std::bad_alloc();
    if (has_room(peer, is_message)) return &peer;
    ++endpoint.counts.refused_ops;
    peer.refused = is_message ? Peer::Refused::message : Peer::Refused::rma;
    return nullptr;
}

// Sends all that may go now: a connection's opening words, replies, notices, requests, and then an ack if
// none carried it.
[[gnu::noinline]] void flush(Peer& peer) noexcept {
    if (!peer.is_up()) return;
    Engine& engine = peer.endpoint.engine;
    const bool caught_up = send_introduction(peer) && send_tally(peer) && send_replies(peer) &&
                           send_flushed(peer) && send_pressure(peer) && send_requests(peer);
    const bool clear = send_flush(peer) && send_ack(peer) && send_parting(peer) && caught_up;
    List<Peer, FlushTag>::remove(peer); // what ended above may have asked for this very flush
    peer.express_limit = clear ? express_limit(peer) : 0;
    if (!clear && engine.standby_parked.exchange(false)) engine.standby_event.signal();
}

} // namespace

Peer* admit(Peer& addressed, bool is_message, size_t length) {
    addressed.allowance -= message_cost(std::min<size_t>(length, addressed.session.eager_limit));
    const bool at_once =
        addressed.express_limit > 0 && addressed.allowance >= 0 && has_room(addressed, is_message);
    return at_once && CompletionQueue::all_have_room() ? &addressed : admit_after_poll(addressed, is_message);
}

void submit(Operation& request) noexcept {
    Peer& peer = *request.peer;
    Engine& engine = peer.endpoint.engine;
    request.step = Step::begin;
    ++peer.unfinished;
    if (peer.endpoint.reports_requests_in_order) peer.endpoint.transmit_order.push_back(request);
    if (peer.express_limit > 0 && !(request.flags & FI_FENCE) && send_request(request)) return;

    queue(request, false);
    ++peer.endpoint.counts.queued_ops;
    if (!peer.is_up() && (peer.queued == 1 || peer.state == PeerState::idle)) dial_for_request(peer);
    engine.flush_soon(peer);
    engine.flush_peers();
}

void reply(Operation& operation, Step step) noexcept {
    Peer& peer = *operation.peer;
    peer.replies.remove(operation);
    operation.step = step;
    peer.replies.push_back(operation);
    peer.endpoint.engine.flush_soon(peer);
}

void await(Operation& operation, Step step) noexcept {
    Peer& peer = *operation.peer;
    List<Operation>& list = step == Step::await_ack            ? peer.unacknowledged
                            : step == Step::await_confirmation ? peer.unconfirmed
                                                               : peer.waiting;
    list.remove(operation);
    operation.step = step;
    list.push_back(operation);
}

Operation& take_for_peer(Peer& peer, Role role, size_t length, std::span<const wire::Target> targets,
                         size_t room) {
    if (peer.session.replies_owed >= kMostRepliesOwed) violation("too many requests are open at once");
    Operations& operations = peer.endpoint.engine.operations;
    NewOperation operation(operations, role, 0, nullptr, &peer, length);
    operation->targets.assign(targets.begin(), targets.end());
    operation->copy.resize(room);
    operation->buffer.assign(operation->copy.data(), room);
    operation->for_peer = true;
    operations.reserve(); // for report_served()
    ++peer.session.replies_owed;
    return operation.release();
}

void refuse(Peer& peer, wire::Status status) {
    Operation& refusal = take_for_peer(peer, Role::answer, 0);
    refusal.status = status;
    refusal.sequence = ++peer.session.delivered;
    ++peer.session.refusals_waiting;
    reply(refusal, Step::send_refusal);
}

void on_ack(Peer& peer, uint32_t ack) {
    for (uint32_t& received = peer.session.acks_received; received != ack; ++received) {
        if (peer.unacknowledged.empty()) violation("an ack covers frames that were not sent");
        if (!peer.endpoint.has_room_for_reports()) throw std::bad_alloc();
        finish_request(peer.unacknowledged.front());
    }
}

void on_refusal(Peer& peer, const wire::Header& header) {
    const wire::Status status = read_status(header);
    if (peer.unacknowledged.empty() || status == wire::Status::ok) violation("a refusal refuses nothing");
    ++peer.session.acks_received;
    peer.unacknowledged.front().status = status;
    finish(peer.unacknowledged.front());
}

void on_flush(Peer& peer, const wire::Header& header) {
    if (std::exchange(flush_named_by(peer, header).owed, true))
        violation("a flush came before the last was answered");
    peer.endpoint.engine.flush_soon(peer);
}

void on_flushed(Peer& peer, const wire::Header& header) {
    Flush& flush = flush_named_by(peer, header);
    if (!std::exchange(flush.out, false)) violation("a flush was answered that was not asked for");
    flush.messages_done = flush.messages_asked;
    // Only a flush that followed the withdrawal shows that the peer has seen it.
    if (&flush == &peer.session.flush(wire::FlushLevel::delivered) && !flush.wanted)
        peer.session.withdrawing = false;
    peer.endpoint.engine.flush_soon(peer);
}

void Engine::flush_listed_peers() noexcept {
    while (!to_flush_.empty()) {
        Peer& peer = to_flush_.pop_front();
        const bool only_owes_ack = peer.express_limit > 0;
        if (!only_owes_ack || !send_ack(peer)) flush(peer);
        if (peer.refused != Peer::Refused::nothing) announce_room(peer);
    }
}

} // namespace ibx
