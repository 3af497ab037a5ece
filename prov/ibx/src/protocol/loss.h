#pragma once

#include "protocol/engine.h"

// The end of a connection. Unfinished operations fail and nothing is replayed; the next send reconnects.
namespace ibx {

// Closes the connection, and forgets all that belonged to it. The peer must be at rest, but for requests
// that have not begun.
void hang_up(Peer& peer) noexcept;

// Closes the connection and fails the peer's operations, though not receives that are still posted.
// Says how many of the application's there were.
size_t fail_operations(Peer& peer, int error, std::string_view reason) noexcept;

// The peer is gone or has misbehaved: fails all that depends on it, and logs the cause once.
void lose(Peer& peer, int error, std::string_view cause, Bytes reject_data = {}) noexcept;

} // namespace ibx
