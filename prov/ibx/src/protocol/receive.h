#pragma once

#include "session/outbox.h"

// Posting receives, and matching arriving messages against them.
namespace ibx {

// Takes what is already here, or else posts the receive.
void match_or_post(Endpoint& endpoint, Operation& receive);

// Lets the receives that are directed at `source` take what is here, now that either has changed its peer.
void rematch_receives(Inbox& inbox, const Peer& source);

// Whether there is nothing to do for a new receive with these flags but to add it to the posted ones.
inline bool only_waits(Endpoint& endpoint, uint64_t flags) {
    return endpoint.inbox(flags & FI_TAGGED).unexpected.empty() && !endpoint.ended &&
           !(flags & FI_MULTI_RECV);
}

// `receive` has its role, flags, context, source, tag, ignore mask and buffer.
[[gnu::always_inline]] inline void post_receive(Endpoint& endpoint, Operation& receive) {
    receive.posted_at = endpoint.engine.age_in_seconds();
    if (only_waits(endpoint, receive.flags)) [[likely]] {
        endpoint.inbox(receive.flags & FI_TAGGED).posted.add(receive);
    } else {
        match_or_post(endpoint, receive);
    }
}

// FI_PEEK, alone or with FI_CLAIM or FI_DISCARD. The caller polls first.
void peek(Endpoint& endpoint, Operation& probe);

// FI_CLAIM, alone or with FI_DISCARD. Throws Failure if the context has claimed nothing.
void receive_claimed(Endpoint& endpoint, Operation& receive);

// Cancels the oldest posted receive with that context, and says whether there was one.
bool cancel_receive(Endpoint& endpoint, void* context);

// Fails the receives that are directed at `source`, or all if it is null. Says how many there were.
size_t fail_receives(Endpoint& endpoint, const Peer* source, int error, std::string_view reason) noexcept;

// Whether the receive can take a message of that length and be reported, in one step.
inline bool takes_whole(const Endpoint& endpoint, const Operation& receive, size_t length) {
    return length <= receive.buffer.front().size && !(receive.flags & FI_MULTI_RECV) &&
           endpoint.receive_order.empty();
}

inline CompletionQueue::Entry entry_of(const Operation& receive, const wire::Envelope& envelope,
                                       size_t length) {
    const uint64_t flags = (receive.flags & kReceiveReportFlags) | data_flag(envelope.header.flags);
    return {receive.context, flags, length, nullptr, envelope.data, envelope.tag};
}

// Ends a receive that is in no list and takes_whole() the payload.
[[gnu::always_inline]] inline void deliver_whole(Operation& receive, Peer& peer,
                                                 const wire::Envelope& envelope, Bytes payload) {
    report_received(peer, receive.flags & FI_COMPLETION, entry_of(receive, envelope, payload.size()));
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
    if (!receive || !takes_whole(peer.endpoint, *receive, reader.rest().size())) return false;
    if (!CompletionQueue::all_have_room()) return false;

    List<Operation>::remove(*receive);
    ++peer.session.messages_received;
    if (header.flags & wire::kWantsAck) acknowledge(peer);
    deliver_whole(*receive, peer, envelope, reader.rest());
    return true;
}

// The same for the case that latency depends on: a short tagged inject, whose receive is reported only to
// a caller who is reading the queue now. That takes no call unless receives are hashed. No tagged receive has
// FI_MULTI_RECV.
[[gnu::always_inline]] inline bool receive_short_inject(Peer& peer, Bytes frame) {
    Endpoint& endpoint = peer.endpoint;
    const size_t length = frame.size() - sizeof(wire::Envelope);
    if (length > kMaxShortInject || endpoint.counters.receive || !endpoint.receive_order.empty())
        return false;
    FrameReader reader(frame);
    const auto header = reader.take<wire::Header>();
    const wire::Header usual{wire::Type::message, wire::kTagged, 0, peer.session.acks_received};
    if (!wire::same_but_for(wire::kHasData, header, usual)) return false;

    const auto tag = reader.take<uint64_t>();
    Operation* receive = endpoint.inbox(true).posted.find_at_once(tag, peer);
    CompletionQueue* queue = endpoint.receive_queue;
    if (!receive || length > receive->buffer.front().size || !(receive->flags & FI_COMPLETION) || !queue ||
        !queue->takes_directly()) {
        return false;
    }
    ++peer.session.messages_received;
    queue->push_directly(entry_of(*receive, {header, tag, reader.take<uint64_t>()}, length));
    List<Operation>::remove(*receive);
    endpoint.engine.operations.give_back(*receive);
    copy_payload(receive->buffer.front().start, reader.rest().data(), length);
    return true;
}

void on_message(Peer& peer, const wire::Header& header, FrameReader frame);
void on_message_head(Peer& peer, const wire::Header& header, FrameReader frame);
void on_message_tail(Peer& peer, const wire::Header& header, FrameReader frame);
void on_message_offer(Peer& peer, const wire::Header& header, FrameReader frame);

} // namespace ibx
