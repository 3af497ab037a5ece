#include "protocol/send.h"

#include "protocol/gpu.h"
#include "protocol/rendezvous.h"

namespace ibx {
namespace {

wire::Envelope envelope_of(const Operation& send, wire::Type type) {
    return {{type, envelope_flags(send.flags)}, send.tag(), send.data};
}

bool send_tails(Operation& send) {
    Peer& peer = *send.peer;
    const size_t most = peer.session.connection->traits.piece_size(send.length, sizeof(wire::Header));
    const Step next = step_after_eager(peer, send.flags);
    while (send.moved < send.length) {
        const BufferRange piece{send.buffer, send.moved, std::min(send.length - send.moved, most)};
        const Step awaits = send.moved + piece.size == send.length ? next : Step::idle;
        const wire::Header header{wire::Type::eager_tail,
                                  awaits == Step::await_ack ? wire::kWantsAck : uint8_t{0}};
        if (!peer.session.send(header, {more_follows(send), awaits == Step::await_confirmation}, piece))
            return false;
        send.moved += piece.size;
    }
    end_eager<Tier::general>(peer, {}, send.length, next, &send);
    return true;
}

bool send_segmented(Operation& send) {
    Session& session = send.peer->session;
    const BufferRange piece{send.buffer, 0,
                            session.connection->traits.stream_frame - sizeof(wire::EagerHead)};
    if (!session.send(wire::EagerHead{envelope_of(send, wire::Type::eager_head), send.length},
                      {more_follows(send)}, piece))
        return false;
    send.moved = piece.size;
    send.step = Step::send_tail;
    send.resume = send_tails;
    return send_tails(send);
}

bool send_message_rts(Operation& send) {
    Peer& peer = *send.peer;
    send.resume = send_message_rts; // its memory may be registered from here on
    if (!peer.session.send(envelope_of(send, wire::Type::message_rts), {more_follows(send)},
                           prepare_rts(send).bytes()))
        return false;
    make_cancellable(send);
    ++peer.table.counts.rendezvous_sends;
    peer.session.await(send, Step::await_sink);
    return true;
}

// The protocol is chosen only when the message's turn comes, as the link and its backpressure are known by
// then.
bool send_message(Operation& send) {
    if (send.buffer.on_gpu()) [[unlikely]] {
        if (send.length > kMaxShortOnGpu) return send_message_rts(send);
        if (!move_to_host(send)) return true;
    }
    const Protocol protocol = choose_protocol(*send.peer, send.length, send.flags);
    if (protocol == Protocol::rendezvous) return send_message_rts(send);
    if (protocol == Protocol::segmented) return send_segmented(send);
    return send_eager<Tier::general>(*send.peer, {send.flags, send.tag(), send.data},
                                     BufferRange{send.buffer, 0, send.length}, nullptr, &send);
}

} // namespace

void post_send(Peer& peer, const Buffer& payload, const Message& message) {
    NewOperation send = new_operation(peer, Role::send, message.flags, message.context, payload.size());
    send->as_send().tag = message.tag;
    send->data = message.data;
    send->buffer = payload;
    if (message.flags & FI_INJECT) send->keep_own_copy();
    submit(*send.release(), send_message);
}

void abandon_send(Operation& send) noexcept {
    assert(send.step == Step::begin);
    send.peer->table.operations.drop_zero_copy(send);
    send.status = wire::Status::failed;
    send.resume = send_message_rts;
}

void on_confirmed(Peer& peer, size_t frames) noexcept {
    List<Operation>& unconfirmed = peer.session.unconfirmed;
    for (; frames > 0 && !unconfirmed.empty(); --frames) finish(unconfirmed.front());
}

} // namespace ibx
