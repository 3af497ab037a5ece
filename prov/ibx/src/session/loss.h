#pragma once

#include "session/peer_table.h"

// The end of a connection that its link could not resume. Unfinished operations fail; tally.h finds what was
// lost.
namespace ibx {

// Closes the connection, and forgets all that belonged to it. The peer must have no operations, except
// requests that have not begun.
void hang_up(Peer& peer) noexcept;

// Closes the connection and fails the peer's operations, though not receives that are still posted.
// Says how many of the application's there were.
size_t fail_operations(Peer& peer, int error, std::string_view reason) noexcept;

// The peer is gone or has misbehaved: fails all that depends on it, and logs the cause once.
// The receives that are directed at it stay posted if it `may_be_late`.
void lose(Peer& peer, int error, std::string_view cause, Bytes reject_data = {},
          bool may_be_late = false) noexcept;

// Connects again with no request waiting, if the peer's tally calls for that.
void dial_to_compare_tallies(Peer& peer) noexcept;

// Takes the place of lose() if the peer has ended while it was dormant, and says so. The requests and
// receives that woke it are for its successor, so they go on waiting, and the caller dials or accepts that.
bool lose_if_dormant_till_now(Peer& peer, std::string_view cause) noexcept;

} // namespace ibx
