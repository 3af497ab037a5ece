#include "protocol/send.h"

#include "protocol/cancel.h"
#include "protocol/rendezvous.h"

namespace ibx {
namespace {

// What a send waits for once the link has its last frame.
Step step_after_last_frame(const Operation& send) {
    if (send.flags & FI_DELIVERY_COMPLETE) return Step::await_ack;
    if (!(send.flags & FI_TRANSMIT_COMPLETE)) return Step::idle;
    switch (send.peer->connection->traits.confirmation) {
        case Confirmation::at_commit:
            return Step::idle;
        case Confirmation::on_request:
            return Step::await_confirmation;
        default:
            return Step::await_ack;
    }
}

wire::Envelope envelope(const OutgoingFrame& frame, wire::Type type, const Operation& send,
                        uint8_t flags = 0) {
    return {frame.header(type, envelope_flags(send.flags) | flags), send.tag, send.data};
}

// One frame, or a head and its tails, which no other request may come between.
bool send_eagerly(Operation& send) {
    using wire::Type;
    const size_t frame_size = send.peer->connection->traits.stream_frame;
    const Step next_step = step_after_last_frame(send);
    for (bool last = false; !last; send.step = Step::send_tail) {
        const Type type = send.step == Step::send_tail                        ? Type::message_tail
                          : sizeof(wire::Envelope) + send.length > frame_size ? Type::message_head
                                                                              : Type::message;
        const size_t header_size = type == Type::message_tail   ? sizeof(wire::Header)
                                   : type == Type::message_head ? sizeof(wire::MessageHead)
                                                                : sizeof(wire::Envelope);
        const size_t size = std::min(send.length - send.moved, frame_size - header_size);
        OutgoingFrame frame(*send.peer, header_size + size);
        if (!frame) return false;

        last = send.moved + size == send.length;
        const uint8_t flags = last && next_step == Step::await_ack ? wire::kWantsAck : 0;
        if (type == Type::message_tail) {
            frame.put(frame.header(type, flags));
        } else {
            frame.put(envelope(frame, type, send, flags));
            if (type == Type::message_head) frame.put(uint64_t{send.length});
        }
        frame.put_payload(send.buffer, std::exchange(send.moved, send.moved + size), size);
        frame.commit({.more = more_follows(send), .confirm = last && next_step == Step::await_confirmation},
                     type != Type::message_tail);
    }
    ++send.peer->endpoint.counts.eager_sends;
    if (next_step == Step::idle) {
        finish(send);
    } else {
        await(send, next_step);
    }
    return true;
}

bool send_offer(Operation& send) {
    const EncodedExposure offer = prepare_offer(send);
    OutgoingFrame frame(*send.peer, sizeof(wire::Envelope) + offer.bytes().size());
    if (!frame) return false;
    frame.put(envelope(frame, wire::Type::message_offer, send));
    frame.put_bytes(offer.bytes());
    frame.commit({.more = more_follows(send)}, true);
    make_cancellable(send);
    ++send.peer->endpoint.counts.rendezvous_sends;
    await(send, Step::await_sink);
    return true;
}

} // namespace

bool post_send(Peer& addressed, const Buffer& payload, const Message& message) {
    Peer* peer = admit(addressed, true, payload.size());
    if (!peer) return false;
    NewOperation send(peer->endpoint.engine.operations, Role::send, message.flags, message.context, peer,
                      payload.size());
    send->tag = message.tag;
    send->data = message.data;
    send->buffer = payload;
    if (message.flags & FI_INJECT) send->keep_own_copy();
    submit(send.release());
    return true;
}

bool send_message(Operation& send) noexcept {
    // A lingering endpoint has reported its sends as done, so they cannot wait for their receives.
    const Peer& peer = *send.peer;
    const size_t limit = peer.endpoint.lingers ? peer.session.eager_limit : eager_limit(peer);
    const bool eager = send.length <= limit && !(send.flags & FI_MATCH_COMPLETE);
    return send.step == Step::send_tail || (eager && !send.offered) ? send_eagerly(send) : send_offer(send);
}

void on_confirmed(Peer& peer, size_t frames) noexcept {
    for (; frames > 0 && !peer.unconfirmed.empty(); --frames) finish(peer.unconfirmed.front());
}

} // namespace ibx
