#pragma once

#include "session/peer_table.h"

namespace ibx {

// A link's `up` and `down` events, which may be those of one of the peer's probes. After the second, the peer
// may be gone.
void on_up(Peer& peer, const Connection& connection);
void on_down(Peer& peer, const Connection& connection);

} // namespace ibx
