#pragma once

#include "session/peer_table.h"

// Flush frames, by which one side learns that the other has delivered, or matched, all its earlier messages.
// A fence needs that, as an eager send completes here before the peer's software has seen it.
namespace ibx {

// Whether a request with FI_FENCE must still wait. It asks for the flush that will end the wait.
bool fence_holds(const Operation& request);

// For the outbox: the questions that are wanted, and the answers that are due. False if the link has no room.
bool send_flush(Peer& peer);
bool send_flushed(Peer& peer);

void on_flush(Peer& peer, const wire::Header& header);
void on_flushed(Peer& peer, const wire::Header& header);

} // namespace ibx
