#pragma once

#include "session/peer_table.h"

// Finding out whether a broken connection lost messages. Both sides count them, and compare their counts
// on the next connection before either sends another. So each reports a gap before a later message matches.
namespace ibx {

// A connection has come up, or is about to end.
void resume_tally(Peer& peer) noexcept;
void close_tally(Peer& peer) noexcept;

// This many queued messages have been given up. The next tally tells the peer, or a gap frame if its
// connection stays.
void count_unsent(Peer& peer, size_t messages, bool connection_stays) noexcept;
// All that was sent on the connection has reached the peer.
void confirm_tally(Peer& peer) noexcept;
// The same, if the link says that it is drained. Asking also makes the link request a confirmation.
void try_to_confirm_tally(Peer& peer) noexcept;

// Tells the application of unconfirmed messages whose fate will not soon be known.
void report_doubt(Peer& peer, int error) noexcept;
// A dial was refused, so the peer is not dialled again merely to compare tallies.
void presume_dead(Peer& peer) noexcept;

// Two records have turned out to be of one endpoint.
void merge_tallies(Peer& from, Peer& to) noexcept;
// The endpoint that the counts belong to is gone.
void forget_tally(Peer& peer) noexcept;

// Sends the tally or gap frame that is owed, if any. Gives false if the link has no room.
bool send_tally(Peer& peer) noexcept;

// The handlers of those two frames. They throw Failure.
void on_tally(Peer& peer, FrameReader frame);
void on_gap(Peer& peer, FrameReader frame);

} // namespace ibx
