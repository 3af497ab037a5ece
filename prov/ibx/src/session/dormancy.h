#pragma once

#include "session/peer_table.h"

// When an FI_EP_RDM peer goes dormant. That is this side's own affair, and nothing of it goes over the wire.
// PeerTable wakes a peer again when it is asked for.
namespace ibx {

// Whether nothing is under way with the peer, and nothing is owed to it. A receive may be directed at it.
bool is_settled(const Peer& peer);

// For each sweep. Says whether the peer had been quiet for long enough, and has now been freed.
bool try_to_fall_dormant(Peer& peer) noexcept;

} // namespace ibx
