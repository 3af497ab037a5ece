#pragma once

#include "session/peer_table.h"

// An endpoint that listens on the wildcard has several addresses, and each may have been given a Peer. The
// handshake tells its own name, and the records then become one, so that its messages keep one order.
namespace ibx {

// The endpoint that was dialled as `peer` calls itself `name`. If a second record goes by that name, its work
// moves to `peer`.
void learn_own_name(Peer& peer, const Address& name);

// Hands the unconnected `from`'s queued requests, receives and addresses to `to`.
void merge(Peer& from, Peer& to);

} // namespace ibx
