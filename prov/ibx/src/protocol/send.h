#pragma once

#include "session/outbox.h"

// Sending messages.
namespace ibx {

constexpr uint64_t kCompletionLevels = FI_TRANSMIT_COMPLETE | FI_DELIVERY_COMPLETE | FI_MATCH_COMPLETE;

// What a message may cost a receiver that did not expect it.
constexpr ptrdiff_t message_cost(size_t length) { return static_cast<ptrdiff_t>(length) + 128; }

struct Message {
    uint64_t flags;
    uint64_t tag;
    uint64_t data;
    void* context;
};

constexpr uint8_t envelope_flags(uint64_t flags) {
    return (flags & FI_TAGGED ? wire::kTagged : 0) | frame_data_flag(flags);
}

// Opens a whole message's frame, and gives the place of its payload.
[[gnu::always_inline]] inline std::byte* put_envelope(std::byte* frame, const Peer& peer,
                                                      const Message& message, uint8_t frame_flags) {
    FrameWriter writer(frame);
    writer.put(wire::Header{wire::Type::message, frame_flags, 0, peer.session.ack_to_send});
    writer.put(message.tag);
    writer.put(message.data);
    return writer.skip(0);
}

// The small-message path: one frame, and no record unless an ack is wanted. It returns false, having
// done nothing, for any message that needs more care.
[[gnu::always_inline]] inline bool send_express(Peer& peer, const void* payload, size_t length,
                                                const Message& message) {
    const uint64_t flags = message.flags;
    if (length >= peer.express_limit || (flags & (FI_FENCE | FI_MATCH_COMPLETE))) return false;
    if ((flags & (FI_TRANSMIT_COMPLETE | FI_DELIVERY_COMPLETE)) == FI_TRANSMIT_COMPLETE) return false;
    if ((peer.allowance -= message_cost(length)) < 0) return false;

    Endpoint& endpoint = peer.endpoint;
    const bool wants_ack = flags & FI_DELIVERY_COMPLETE;
    if (wants_ack) {
        endpoint.engine.operations.reserve();
    } else if (!CompletionQueue::all_have_room()) {
        return false;
    }
    Connection& connection = *peer.connection;
    std::byte* frame = connection.reserve(sizeof(wire::Envelope) + length);
    if (!frame) return false;

    const uint8_t frame_flags = envelope_flags(flags) | (wants_ack ? wire::kWantsAck : 0);
    fill_frame(connection, put_envelope(frame, peer, message, frame_flags), payload, length);
    connection.commit({.more = (flags & FI_MORE) != 0});
    ++peer.session.messages_sent;
    ++endpoint.counts.eager_sends;

    if (!wants_ack) {
        report_sent(endpoint, flags, message.context);
        return true;
    }
    Operation& send =
        Operations::start(endpoint.engine.operations.take(Role::send, flags, message.context, &peer), 0);
    send.tag = message.tag;
    send.step = Step::await_ack;
    peer.unacknowledged.push_back(send);
    ++peer.unfinished;
    return true;
}

// The shortest path, for an inject that is never reported. As admit() does, this charges the allowance.
inline bool admit_short_inject(Peer& peer, size_t length) {
    return length <= kMaxShortInject && peer.express_limit > 0 && !peer.endpoint.counters.send &&
           (peer.allowance -= message_cost(length)) >= 0;
}

// When the link has no room it gives false, and the message is left in `frame`.
[[gnu::always_inline]] inline bool send_short_inject(Peer& peer, ShortFrame& frame, const void* payload,
                                                     size_t length, const Message& message) {
    copy_payload(put_envelope(frame.bytes, peer, message, envelope_flags(message.flags)), payload, length);
    frame.size = sizeof(wire::Envelope) + length;
    if (!peer.connection->send(frame)) [[unlikely]]
        return false;
    ++peer.session.messages_sent;
    ++peer.endpoint.counts.eager_sends;
    return true;
}

// Any message. False means -FI_EAGAIN.
bool post_send(Peer& peer, const Buffer& payload, const Message& message);

// The largest message that may go to the peer without waiting for its receive.
inline size_t eager_limit(const Peer& peer) {
    return peer.session.pressure_heard == wire::Pressure::none ? peer.session.eager_limit : kInjectSize;
}

// For the outbox.
bool send_message(Operation& send) noexcept;

void on_confirmed(Peer& peer, size_t frames) noexcept;

} // namespace ibx
