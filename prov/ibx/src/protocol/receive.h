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

// A one-frame message that on_message() could not finish by itself.
void place_message(Peer& peer, const wire::Envelope& envelope, Bytes payload, PostedReceives::Match match);

// The small-message path.
[[gnu::always_inline]] inline void on_message(Peer& peer, wire::Header header, FrameReader frame) {
    const auto [tag, data] = frame.take<std::array<uint64_t, 2>>();
    const Bytes payload = frame.rest();
    Endpoint& endpoint = peer.endpoint;
    PostedReceives& posted = endpoint.inbox(header.flags & wire::kTagged).posted;
    const PostedReceives::Match match = posted.find(tag, peer);

    Operation* const receive = match.receive;
    if (receive && payload.size() <= receive->buffer.front().size && !(receive->flags & FI_MULTI_RECV))
        [[likely]] {
        posted.remove(match);
        copy_payload(receive->buffer.front().start, payload.data(), payload.size());
        const uint64_t flags = (receive->flags & kReceiveReportFlags) | data_flag(header.flags);
        report_received(peer, receive->flags & FI_COMPLETION,
                        {receive->context, flags, payload.size(), nullptr, data, tag});
        endpoint.engine.operations.give_back(*receive);
    } else {
        place_message(peer, {header, tag, data}, payload, match);
    }
    if (header.flags & wire::kWantsAck) acknowledge(peer);
}

void on_message_head(Peer& peer, const wire::Header& header, FrameReader frame);
void on_message_tail(Peer& peer, const wire::Header& header, FrameReader frame);
void on_message_offer(Peer& peer, const wire::Header& header, FrameReader frame);

} // namespace ibx
