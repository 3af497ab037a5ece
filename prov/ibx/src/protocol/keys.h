#pragma once

#include "session/outbox.h"

// Learned keys. A request that the target serves brings the question what its key stands for on the adapter,
// and the requests after the answer go one-sided. The target revokes such a key without asking, so an answer
// may be stale. The adapter then refuses the transfer, and the target's software serves it instead.
namespace ibx {

// Goes ahead of a request that the target serves, if its key is worth asking for and there is room.
void ask_for_key(const Operation& request) noexcept;

// The region with this key has closed, or has changed. Tells the peers that have asked for it.
void recall_key(PeerTable& table, uint64_t key) noexcept;

void on_ask_key(Peer& peer, FrameReader frame);
void on_key(Peer& peer, const wire::Header& header, FrameReader frame);
void on_rma_done(Peer& peer, const wire::Header& header, FrameReader frame);

} // namespace ibx
