#pragma once

#include "worker/worker.h"

// Keeping messages that no receive has matched, within a budget. Near it senders are asked to keep their
// payloads, and at it to stop. Credits are never withheld, so everything else still flows.
namespace ibx {

// `contents` is the payload so far, or the encoded offer.
Unexpected& keep_unexpected(Peer& peer, const wire::Envelope& envelope, size_t length, Unexpected::Form form,
                            Bytes contents);

// Takes a message out of matching, for the receive that comes with the same context.
void claim(Unexpected& message, void* context);

void drop(Unexpected& message) noexcept;
void drop_all_unexpected(Endpoint& endpoint) noexcept;

// The peer's offer with that cookie, if no receive has taken it.
Unexpected* find_offer(const Peer& peer, wire::Cookie cookie);

// A connection has ended: messages that depended on it can no longer arrive.
void mark_incomplete_as_lost(Peer& peer) noexcept;

// Now and then. Says whether a large pile of messages has gone since the last time.
bool review_unexpected(Endpoint& endpoint) noexcept;

void on_pressure(Peer& peer, const wire::Header& header);

} // namespace ibx
