#pragma once

#include "session/peer_table.h"

// Ending operations. Each ends exactly once. All but two kinds of receive do so here: one that takes a whole
// eager message ends in deliver_whole(), and one that gets no message in Matcher::end_unmatched().
namespace ibx {

// Adds an entry with its source to the endpoint's receive queue, which there must be.
void push_from(Peer& source, const CompletionQueue::Entry& entry) noexcept;

[[gnu::always_inline]] inline void report_received(const Reporter& reporter, Peer& source, bool wanted,
                                                   const CompletionQueue::Entry& entry) {
    if (CompletionQueue* queue = wanted ? reporter.receive_queue : nullptr) {
        if (queue->takes_directly()) [[likely]] {
            queue->push_directly(entry);
        } else if (source.source_id == FI_ADDR_NOTAVAIL ||
                   !queue->queue_at_once(entry, source.source_id, source.tenancy)) {
            // A copy, so that the other branch can keep the entry in registers.
            push_from(source, {entry.op_context, entry.flags, entry.len, entry.buf, entry.data, entry.tag});
        }
    }
    if (reporter.counters.receive) reporter.counters.receive->count(true);
}

// A peer's RMA or atomic has been carried out here. `flags` are those of its completion, if it has one.
// With CQ data it may need an operation, which must have been reserved.
void report_served(Peer& peer, uint64_t flags, uint64_t data, size_t length) noexcept;

constexpr char kShutDown[] = "this side shut the connection down";

// The application lets go of a connection. Its requests are reported now, and not later. One that a lingering
// connection will deliver is a success if no more was asked than that its buffer be free.
void report_requests_early(Peer& peer) noexcept;

// Reports a started operation that is in no list: the failure given, else its own status, else success.
// The record stays, with the role of an answer. In a ReportOrder, all this waits for the operation's turn.
void conclude(Operation& operation, int error = 0, std::string_view reason = {}) noexcept;

// Concludes a started operation, wherever it is, and recycles it.
void finish(Operation& operation, int error = 0, std::string_view reason = {}) noexcept;

// A fence may be waiting for the request, or a caller that was refused.
[[gnu::always_inline]] inline void retire_and_resume(const Operation& request) {
    Peer& peer = *request.peer;
    peer.session.retire(request);
    if (!peer.session.requests.empty() || peer.refused != Peer::Refused::nothing) flush_soon(peer);
}

// finish(), in fewer steps, for a request that has succeeded. The counts of small RMA depend on it.
[[gnu::always_inline]] inline void finish_request(Operation& request) noexcept {
    if (request.is_in_order()) [[unlikely]]
        return finish(request);
    const PeerTable& table = request.peer->table;
    Operations& operations = table.operations;
    List<Operation>::remove(request);
    operations.drop_zero_copy(request);
    retire_and_resume(request);
    table.reporter.sent(request.flags, request.context);
    operations.give_back(request);
}

} // namespace ibx
