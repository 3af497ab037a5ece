#pragma once

#include "worker/worker.h"

// fi_cancel. A posted receive and a request that has not begun end at once. A send that waits for its
// receive is withdrawn, and ends when the peer says whether a receive came first.
namespace ibx {

// Lets fi_cancel find a request that has not begun, or a send that has made its offer.
void make_cancellable(Operation& request) noexcept;

void cancel_queued(Operation& request) noexcept;

// Cancels one operation with that context, if there is one that can be.
void cancel(Endpoint& endpoint, void* context);

// A connected peer's timer. A cancel must end, so a peer that never answers loses its connection.
void watch_withdrawals(Peer& peer) noexcept;

// For the outbox.
bool send_withdrawal(Operation& withdrawal) noexcept;
void on_withdrawal(Peer& peer, FrameReader frame);

} // namespace ibx
