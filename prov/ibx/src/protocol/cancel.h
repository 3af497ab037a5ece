#pragma once

#include "match/matcher.h"

// fi_cancel. A posted receive and a request that has not begun end at once. A send whose RTS is out is
// withdrawn, and ends when the peer says whether a receive came first.
namespace ibx {

// Cancels one operation with that context, if there is one that can be.
void cancel(Matcher& matcher, void* context);

// A connected peer's timer. A cancel must end, so a peer that never answers loses its connection.
void watch_cancelled_sends(Peer& peer) noexcept;

void on_cancel_rts(Matcher& matcher, Peer& peer, FrameReader frame);

} // namespace ibx
