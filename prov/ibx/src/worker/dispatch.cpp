// From the links' events to the code that handles each.

#include "match/matcher.h"
#include "protocol/atomics.h"
#include "protocol/cancel.h"
#include "protocol/receive.h"
#include "protocol/rendezvous.h"
#include "protocol/send.h"
#include "session/dialling.h"
#include "session/disconnect.h"
#include "session/loss.h"
#include "support/failure.h"
#include "support/threads/cancellation.h"

namespace ibx {
namespace {

// A handler that runs out of memory has changed nothing, so its frame can be handled again.
void handle(Peer& peer, const wire::Header& header, FrameReader frame) {
    switch (header.type) {
        using enum wire::Type;
        case message:
            return on_message(peer, header, frame);
        case message_head:
            return on_message_head(peer, header, frame);
        case message_tail:
            return on_message_tail(peer, header, frame);
        case message_offer:
            return on_message_offer(peer, header, frame);
        case write:
            return on_write(peer, header, frame);
        case write_offer:
            return on_write_offer(peer, header, frame);
        case read:
            return on_read(peer, header, frame);
        case read_offer:
            return on_read_offer(peer, frame);
        case atomic:
            return on_atomic(peer, header, frame);
        case grant:
            return on_grant(peer, frame);
        case data:
            return on_data(peer, frame);
        case source_done:
            return on_source_done(peer, header, frame);
        case sink_done:
            return on_sink_done(peer, header, frame);
        case ack:
            return;
        case refusal:
            return on_refusal(peer, header);
        case pressure:
            return on_pressure(peer, header);
        case parting:
            return on_parting(peer, header);
        case withdrawal:
            return on_withdrawal(peer, frame);
        case flush:
            return on_flush(peer, header);
        case flushed:
            return on_flushed(peer, header);
        case introduction:
            return on_introduction(peer, frame);
        case tally:
            return on_tally(peer, frame);
        case gap:
            return on_gap(peer, frame);
        default:
            violation("a frame has an unknown type");
    }
}

[[gnu::always_inline]] inline void need_room_for_reports(const Peer& peer) {
    if (!CompletionQueue::all_have_room() && !peer.endpoint.make_room_for_reports()) throw std::bad_alloc();
}

void on_frame(Peer& peer, FrameReader frame) {
    using enum wire::Type;
    Session& session = peer.session;
    const auto header = frame.take<wire::Header>();
    if (header.ack != session.acks_received) on_ack(peer, header.ack);
    need_room_for_reports(peer);
    handle(peer, header, frame);
    const bool ends_message = header.type == message || header.type == message_offer ||
                              (header.type == message_tail && !session.is_inside_message());
    ++(ends_message ? session.messages_received : session.other_frames);
}

void on_up_or_down(Peer& peer, const LinkEvent& event) noexcept try {
    const Uncancellable uncancellable;
    if (event.kind == LinkEvent::Kind::up) return on_up(peer, *event.connection);
    on_down(peer, *event.connection);
} catch (const std::exception& caught) {
    lose(peer, code_of(caught), caught.what());
}

// False if there was no memory for it.
[[gnu::noinline]] bool on_event(Peer& peer, const LinkEvent& event) noexcept try {
    switch (event.kind) {
        using enum LinkEvent::Kind;
        case frame:
            on_frame(peer, FrameReader({event.frame, event.size}));
            break;
        case transferred:
            need_room_for_reports(peer);
            on_transferred(*event.transfer);
            break;
        case confirmed:
            need_room_for_reports(peer); // a link confirms fewer frames at once than there is room kept for
            on_confirmed(peer, event.size);
            break;
        case writable:
            peer.endpoint.engine.flush_soon(peer);
            break;
        default:
            on_up_or_down(peer, event);
    }
    return true;
} catch (const std::bad_alloc&) {
    return false;
} catch (const std::exception& caught) {
    lose(peer, code_of(caught), caught.what());
    return true;
}

} // namespace

[[gnu::always_inline]] inline std::span<const LinkEvent> dispatch_events(
    std::span<const LinkEvent> events) noexcept {
    for (const LinkEvent& event : events) {
        auto* peer = static_cast<Peer*>(event.connection->owner);
        if (!peer) continue; // closed earlier in this batch
        if (event.kind == LinkEvent::Kind::frame) [[likely]] {
            const Bytes frame(event.frame, event.size);
            if (receive_short_inject(*peer, frame) || receive_express(*peer, frame)) continue;
        }
        if (!on_event(*peer, event)) [[unlikely]]
            return {&event, events.data() + events.size()};
    }
    return {};
}

std::span<const LinkEvent> Engine::dispatch_while_possible(std::span<const LinkEvent> events) noexcept {
    return dispatch_events(events);
}

[[gnu::noinline]] void Engine::dispatch(std::span<const LinkEvent> events) noexcept {
    const std::span<const LinkEvent> rest = dispatch_events(events);
    if (!rest.empty()) static_cast<Peer*>(rest.front().connection->owner)->endpoint.engine.hold_back(rest);
}

// Apart, so that dispatch_one() need save no register for the look-up.
[[gnu::noinline]] void Engine::dispatch_among_hashed(const LinkEvent& event, Peer& peer) noexcept {
    if (!receive_short_inject(peer, {event.frame, event.size})) dispatch({&event, 1});
}

void Engine::dispatch_one(const LinkEvent& event) noexcept {
    auto* peer = static_cast<Peer*>(event.connection->owner);
    if (!peer) return;
    if (event.kind == LinkEvent::Kind::frame) [[likely]] {
        if (peer->endpoint.inbox(true).posted.has_hashed()) return dispatch_among_hashed(event, *peer);
        if (receive_short_inject(*peer, {event.frame, event.size})) return;
    } else if (event.kind == LinkEvent::Kind::transferred && CompletionQueue::all_have_room()) {
        return on_transferred(*event.transfer);
    }
    dispatch({&event, 1});
}

} // namespace ibx
