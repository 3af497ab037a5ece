#pragma once

#include "worker/worker.h"

// Ending a connection in good order: when an endpoint closes, and when a peer leaves the address vector.
// In the second case the other side may still be sending, so it is asked, and agrees once it is at rest.
namespace ibx {

// For the outbox: chooses Session::parting_to_tell.
void consider_parting(Peer& peer) noexcept;

void on_parting(Peer& peer, const wire::Header& header);

// A leaving peer's timer: hangs up once the link has drained.
void continue_leaving(Peer& peer, TimePoint now) noexcept;

// Closes a connection that both sides have finished with, and dials again if new requests are waiting.
void part(Peer& peer) noexcept;

} // namespace ibx
