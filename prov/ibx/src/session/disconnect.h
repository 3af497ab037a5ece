#pragma once

#include "session/peer_table.h"

// Ending a connection in good order: when an endpoint closes, and when a peer leaves the address vector.
// In the second case the other side may still be sending, so it is asked, and agrees once it is at rest.
namespace ibx {

inline bool has_agreed_to_disconnect(const Peer& peer) {
    return peer.state() == PeerState::leaving || peer.session.flow.agreed_to_disconnect;
}

// Once this side is leaving, each side has all of the other's messages, so even a timeout loses nothing.
inline bool is_orderly_end(const Peer& peer, int error) {
    if (peer.state() == PeerState::leaving) return error != EPROTO;
    return peer.session.flow.agreed_to_disconnect && error == FI_ECONNRESET && !peer.table.is_msg;
}

// For the outbox: sends what this side has to say about it. False if the link has no room.
bool send_disconnect(Peer& peer) noexcept;
void on_disconnect(Peer& peer, const wire::Header& header);

// A leaving peer's timer: disconnects once the link has drained.
void continue_leaving(Peer& peer, TimePoint now) noexcept;

// Closes a connection that both sides have finished with, and dials again if new requests are waiting.
void disconnect(Peer& peer) noexcept;

} // namespace ibx
