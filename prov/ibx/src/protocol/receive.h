#pragma once

#include "protocol/outbox.h"

// Posting receives, and matching arriving messages against them.
namespace ibx {

// Takes what is already here, or else posts the receive.
void match_or_post(Endpoint& endpoint, Operation& receive);

// The same for a receive that has been posted before.
void repost_receive(Endpoint& endpoint, Operation& receive);

// `receive` has its role, flags, context, source, tag, ignore mask and buffer.
[[gnu::always_inline]] inline void post_receive(Endpoint& endpoint, Operation& receive) {
    receive.posted_at = endpoint.engine.age_in_seconds();
    Inbox& inbox = endpoint.inbox(receive.flags & FI_TAGGED);
    if (inbox.unexpected.empty() && !endpoint.ended && !(receive.flags & FI_MULTI_RECV)) [[likely]] {
        inbox.posted.add(receive);
    } else {
        match_or_post(endpoint, receive);
    }
}

// FI_PEEK, alone or with FI_CLAIM or FI_DISCARD.
void peek(Endpoint& endpoint, Operation& probe);

// FI_CLAIM, alone or with FI_DISCARD. Throws Failure if the context has claimed nothing.
void receive_claimed(Endpoint& endpoint, Operation& receive);

// Cancels the oldest posted receive with that context, if there is one.
void cancel_receive(Endpoint& endpoint, void* context);

// Fails the receives that are directed at `source`, or all if it is null. Says how many there were.
size_t fail_receives(Endpoint& endpoint, const Peer* source, int error, std::string_view reason) noexcept;

inline bool takes_whole(const Operation& receive, size_t length) {
    return length <= receive.buffer.front().size && !(receive.flags & FI_MULTI_RECV);
}

// Ends a receive that is in no list and takes_whole() the payload.
[[gnu::always_inline]] inline void deliver_whole(Operation& receive, Peer& peer,
                                                 const wire::Envelope& envelope, Bytes payload) {
    const uint64_t flags = (receive.flags & kReceiveReportFlags) | data_flag(envelope.header.flags);
    report_received(peer, receive.flags & FI_COMPLETION,
                    {receive.context, flags, payload.size(), nullptr, envelope.data, envelope.tag});
    peer.endpoint.engine.operations.give_back(receive);
    // Last, so that nothing is kept across a call. Nobody sees the report before the lock is released.
    copy_payload(receive.buffer.front().start, payload.data(), payload.size());
}

// The small-message path. It returns false, having done nothing, for any frame that needs more care.
[[gnu::always_inline]] inline bool receive_express(Peer& peer, Bytes frame) {
    if (frame.size() < sizeof(wire::Envelope)) return false;
    FrameReader reader(frame);
    const wire::Envelope envelope{reader.take<wire::Header>(), reader.take<uint64_t>(),
                                  reader.take<uint64_t>()};
    const wire::Header header = envelope.header;
    if (header.type != wire::Type::message || header.ack != peer.session.acks_received) return false;

    Operation* receive =
        peer.endpoint.inbox(header.flags & wire::kTagged).posted.find_at_once(envelope.tag, peer);
    if (!receive || !takes_whole(*receive, reader.rest().size())) return false;
    List<Operation>::remove(*receive);
    ++peer.session.frames;
    if (header.flags & wire::kWantsAck) acknowledge(peer);
    deliver_whole(*receive, peer, envelope, reader.rest());
    return true;
}

void on_message(Peer& peer, const wire::Header& header, FrameReader frame);
void on_message_head(Peer& peer, const wire::Header& header, FrameReader frame);
void on_message_tail(Peer& peer, const wire::Header& header, FrameReader frame);
void on_message_offer(Peer& peer, const wire::Header& header, FrameReader frame);

} // namespace ibx
