#pragma once

#include "session/finish.h"

// What this side owes a peer for its frames: acks, NACKs, and the records that wait to send an answer.
namespace ibx {

inline NewOperation new_operation(Peer& peer, Role role, uint64_t flags, void* context, size_t length) {
    Operations& operations = peer.table.operations;
    return {&operations.take(role, flags, context, &peer).start(length), {&operations}};
}

// A started record for one of the peer's requests, with a copy of the targets and `room` bytes of its own.
Operation& take_for_peer(Peer& peer, Role role, size_t length, std::span<const Target> targets = {},
                         size_t room = 0);

// Moves the operation among the replies, from where the outbox calls `send`.
void reply(Operation& operation, Operation::Resume send) noexcept;

// A frame that wanted an ack gets one of these two. The ack rides on the next frame to the peer.
[[gnu::always_inline]] inline void acknowledge(Peer& peer) {
    Flow& flow = peer.session.flow;
    ++flow.delivered;
    if (flow.nacks_waiting == 0) flow.ack_to_send = flow.delivered;
    acknowledge_soon(peer);
}
void refuse(Peer& peer, wire::Status status);

// The peer's answers to this side's frames. Each ends the oldest operations that wait for one.
void on_ack(Peer& peer, uint32_t ack);
void on_nack(Peer& peer, const wire::Header& header);

} // namespace ibx
