// From the links' events to the code that handles each.

#include "protocol/atomics.h"
#include "protocol/bulk.h"
#include "protocol/connections.h"
#include "protocol/loss.h"
#include "protocol/parting.h"
#include "protocol/receive.h"
#include "protocol/send.h"
#include "protocol/unexpected.h"
#include "support/failure.h"

namespace ibx {
namespace {

void on_frame(Peer& peer, FrameReader frame) {
    const auto header = frame.take<wire::Header>();
    ++peer.session.frames;
    if (header.ack != peer.session.acks_received) on_ack(peer, header.ack);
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
        default:
            violation("a frame has an unknown type");
    }
}

[[gnu::noinline]] void on_event(Peer& peer, const LinkEvent& event) noexcept try {
    switch (event.kind) {
        using enum LinkEvent::Kind;
        case frame:
            return on_frame(peer, FrameReader({event.frame, event.size}));
        case transferred:
            return on_transferred(*event.transfer);
        case confirmed:
            return on_confirmed(peer, event.size);
        case writable:
            return peer.endpoint.engine.flush_soon(peer);
        case up:
            return on_up(peer);
        default:
            return on_down(peer);
    }
} catch (const std::exception& caught) {
    lose(peer, code_of(caught), caught.what());
}

} // namespace

[[gnu::noinline]] void Engine::dispatch(std::span<const LinkEvent> events) noexcept {
    for (const LinkEvent& event : events) {
        auto* peer = static_cast<Peer*>(event.connection->owner);
        if (!peer) continue; // closed earlier in this batch
        if (event.kind == LinkEvent::Kind::frame) [[likely]] {
            const Bytes frame(event.frame, event.size);
            if (receive_short_inject(*peer, frame) || receive_express(*peer, frame)) continue;
        }
        on_event(*peer, event);
    }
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
    } else if (event.kind == LinkEvent::Kind::transferred) {
        return on_transferred(*event.transfer);
    }
    dispatch({&event, 1});
}

} // namespace ibx
