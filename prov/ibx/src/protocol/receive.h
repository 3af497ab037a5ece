#pragma once

#include "match/matcher.h"
#include "protocol/tier.h"
#include "session/outbox.h"

// Receiving messages: posting receives, and giving each message to its receive, whichever of them came first.
namespace ibx {

// A receive for these calls has its flags, context, source, tag, ignore mask and buffer, and is not started.

// Whether a fast tier can take a new receive with these flags. Neither can fail. The inject tier only adds it
// to the posted ones, and the immediate tier may give it one message.
template <Tier tier>
[[gnu::always_inline]] inline bool may_post_receive(Matcher& matcher, uint64_t flags) {
    const bool is_easy = tier == Tier::inject ? matcher.inbox(flags & FI_TAGGED).unexpected.empty()
                                              : CompletionQueue::all_have_room();
    return is_easy && !matcher.ended && !(flags & FI_MULTI_RECV);
}

// Hands over a short message for a receive that then needs no record. False, with nothing changed, unless it
// fits, and its report need only be queued.
[[gnu::always_inline]] inline bool take_at_once(Matcher& matcher, Unexpected& message, uint64_t flags,
                                                void* context, std::span<std::byte> buffer) {
    const Peer& peer = *message.peer;
    const Reporter& reporter = peer.table.reporter;
    if (!Matcher::is_short(message) || message.length > buffer.size() || !(flags & FI_COMPLETION) ||
        !reporter.plain_receive_queue || !reporter.receive_order.empty() ||
        peer.source_id == FI_ADDR_NOTAVAIL)
        return false;
    const uint64_t reported = (flags & kReceiveReportFlags) | data_flag(message.flags);
    if (!reporter.plain_receive_queue->queue_at_once(
            {context, reported, message.length, nullptr, message.data, message.tag}, peer.source_id,
            peer.tenancy))
        return false;
    copy_payload(buffer.data(), message.storage(), message.length);
    matcher.drop(message);
    flush_peers(matcher.peers.scheduler);
    return true;
}

// These take what is already here, or else post the receive. The first is for the immediate tier, whose
// caller has looked for the `message`.
void match_one_or_post(Matcher& matcher, Operation& receive, Unexpected* message) noexcept;
void post_receive(Matcher& matcher, Operation& receive);
void post_shared_receive(SharedReceives& shared, Operation& receive);
// FI_PEEK, alone or with FI_CLAIM or FI_DISCARD. The caller polls first.
void peek(Matcher& matcher, Operation& probe);
// FI_CLAIM, alone or with FI_DISCARD. Throws Failure if the context has claimed nothing.
void receive_claimed(Matcher& matcher, Operation& receive);

// Lets the receives that are directed at `source` take what is here, after Matcher::redirect().
void rematch_receives(Matcher& matcher, const Peer& source);

// Whether the receive can take a message of that length and be reported, in one step. For the inject tier
// that means straight into the array of a caller who is reading the queue now. No tagged receive has
// FI_MULTI_RECV.
template <Tier tier>
[[gnu::always_inline]] inline bool takes_whole(const Reporter& reporter, const Operation& receive,
                                               size_t length) {
    if (length > receive.buffer.front().size || receive.buffer.on_gpu() || !reporter.receive_order.empty())
        return false;
    if constexpr (tier != Tier::inject) return !(receive.flags & FI_MULTI_RECV);
    return (receive.flags & FI_COMPLETION) && reporter.plain_receive_queue &&
           reporter.plain_receive_queue->takes_directly();
}

// Ends a receive that is in no list and takes_whole() the payload.
template <Tier tier>
[[gnu::always_inline]] inline void deliver_whole(const Reporter& reporter, Operation& receive, Peer& peer,
                                                 const wire::Envelope& envelope, Bytes payload) {
    const uint64_t flags = (receive.flags & kReceiveReportFlags) | data_flag(envelope.header.flags);
    const CompletionQueue::Entry entry{receive.context, flags,         payload.size(),
                                       nullptr,         envelope.data, envelope.tag};
    if constexpr (tier == Tier::inject) {
        reporter.plain_receive_queue->push_directly(entry);
    } else {
        report_received(reporter, peer, receive.flags & FI_COMPLETION, entry);
    }
    peer.table.operations.give_back(receive);
    // Last, so that nothing is kept across a call. Nobody sees the report before the lock is released.
    if constexpr (tier == Tier::inject)
        return copy_payload(receive.buffer.front().start, payload.data(), payload.size());
    peer.session.take(receive.buffer.front().start, payload, payload.size());
}

// For on_eager(): the search that misses nothing, and an eager message that `receive`, which may be null,
// cannot take in one step.
Operation* find_posted(Matcher& matcher, const Peer& peer, const wire::Envelope& envelope);
void keep_or_absorb(Matcher& matcher, Peer& peer, Operation* receive, const wire::Envelope& envelope,
                    Bytes payload);

// For its immediate tier. False, with nothing changed, if a receive may match or the message is not easily
// kept.
bool keep_if_unawaited(Matcher& matcher, Peer& peer, wire::Header header, FrameReader frame) noexcept;

// A message in one frame. The inject tier takes it only if it is tagged, and for the oldest receive. The
// immediate tier also keeps a short one that no receive awaits.
template <Tier tier>
[[gnu::always_inline]] inline bool on_eager(Matcher& matcher, const Reporter& reporter, Peer& peer,
                                            const wire::Header& header, FrameReader frame) {
    const FrameReader unread = frame;
    const wire::Envelope envelope{header, frame.take<uint64_t>(), frame.take<uint64_t>()};
    PostedReceives& posted = matcher.inbox(tier == Tier::inject || (header.flags & wire::kTagged)).posted;
    Operation* receive = tier == Tier::general ? find_posted(matcher, peer, envelope)
                                               : posted.find_at_once(envelope.tag, peer);
    if (tier == Tier::immediate && !receive) [[unlikely]]
        return keep_if_unawaited(matcher, peer, header, unread);
    const bool is_whole = receive && takes_whole<tier>(reporter, *receive, frame.rest().size());
    if (!is_whole && tier != Tier::general) return false;
    if (!is_whole) keep_or_absorb(matcher, peer, receive, envelope, frame.rest());
    if (tier != Tier::inject && (header.flags & wire::kWantsAck)) acknowledge(peer);
    if (!is_whole) return true;
    posted.remove(*receive, tier == Tier::general);
    deliver_whole<tier>(reporter, *receive, peer, envelope, frame.rest());
    return true;
}

void on_eager_head(Matcher& matcher, Peer& peer, const wire::Header& header, FrameReader frame);
void on_eager_tail(Peer& peer, const wire::Header& header, FrameReader frame);
void on_message_rts(Matcher& matcher, Peer& peer, const wire::Header& header, FrameReader frame);

} // namespace ibx
