#pragma once

#include "session/peer_table.h"

// When a peer that is not connected is tried again. Its timer then brings the next attempt.
namespace ibx {

constexpr Duration kFirstBackoff = std::chrono::milliseconds(1);
constexpr Duration kLongestBackoff = std::chrono::milliseconds(500);

// Gives the peer the whole of FI_IBX_CONNECT_TIMEOUT.
inline void start_clock(Peer& peer) {
    peer.dialling.patience = Countdown(peer.table.settings.connect_timeout);
    peer.dialling.backoff = kFirstBackoff;
}

// Sets the timer for `due`, or sooner, since a Countdown must be looked at often.
inline void look_again(Peer& peer, TimePoint due = kNever) {
    const TimePoint at_the_latest = now() + peer.table.settings.connect_timeout / 8;
    set_timer(peer, std::min({due, peer.dialling.patience.next_look(), at_the_latest}));
}

// Drops the attempt in hand, if there is one, and pauses before the next.
inline void back_off(Peer& peer) {
    Dialling& dialling = peer.dialling;
    peer.close_connections();
    peer.session.flow = {};
    peer.transition(PeerEvent::back_off);
    // Jitter keeps a crowd from coming back all at once.
    dialling.next_step = now() + dialling.backoff / 2 + Duration(random_bits() % dialling.backoff.count());
    dialling.backoff = std::min(2 * dialling.backoff, kLongestBackoff);
    look_again(peer, dialling.next_step);
}

// Starts connecting to an idle peer, after a pause.
inline void dial_soon(Peer& peer) noexcept {
    start_clock(peer);
    back_off(peer);
}

} // namespace ibx
