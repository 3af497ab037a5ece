#include "session/replies.h"

namespace ibx {
namespace {

// An honest peer has at most kMaxQueueSize requests out.
constexpr size_t kMostRepliesOwed = 2 * kMaxQueueSize;

// Its header acknowledges every frame before the one that it refuses.
bool send_nack(Operation& nack) {
    Flow& flow = nack.peer->session.flow;
    const uint32_t refused = nack.as_nack().frame;
    flow.ack_to_send = refused - 1;
    if (!nack.peer->session.send(wire::Header{wire::Type::nack, 0, uint16_t(nack.status)})) return false;
    flow.ack_sent = refused;
    flow.ack_to_send = --flow.nacks_waiting > 0 ? refused : flow.delivered;
    finish(nack);
    return true;
}

} // namespace

Operation& take_for_peer(Peer& peer, Role role, size_t length, std::span<const Target> targets, size_t room) {
    if (peer.session.flow.replies_owed >= kMostRepliesOwed) violation("too many requests are open at once");
    NewOperation operation = new_operation(peer, role, 0, nullptr, length);
    operation->targets.assign(targets.begin(), targets.end());
    operation->copy.resize(room);
    operation->buffer.assign(operation->copy.data(), room);
    operation->for_peer = true;
    peer.table.operations.reserve(); // for report_served()
    ++peer.session.flow.replies_owed;
    return *operation.release();
}

void reply(Operation& operation, Operation::Resume send) noexcept {
    operation.step = Step::reply;
    operation.resume = send;
    operation.peer->session.replies.move_to_back(operation);
    flush_soon(*operation.peer);
}

void refuse(Peer& peer, wire::Status status) {
    Operation& nack = take_for_peer(peer, Role::answer, 0);
    nack.status = status;
    nack.as_nack().frame = ++peer.session.flow.delivered;
    ++peer.session.flow.nacks_waiting;
    reply(nack, send_nack);
}

void on_ack(Peer& peer, uint32_t ack) {
    Session& session = peer.session;
    for (uint32_t& received = session.flow.acks_received; received != ack; ++received) {
        if (session.unacknowledged.empty()) violation("an ack covers frames that were not sent");
        if (!peer.table.reporter.has_room()) throw std::bad_alloc();
        finish_request(session.unacknowledged.front());
    }
}

void on_nack(Peer& peer, const wire::Header& header) {
    const wire::Status status = read_status(header);
    Operation* refused = peer.session.unacknowledged.first();
    if (!refused || status == wire::Status::ok) violation("a refusal refuses nothing");
    ++peer.session.flow.acks_received;
    refused->status = status;
    finish(*refused);
}

} // namespace ibx
