#pragma once

#include "session/replies.h"

// What goes to a peer next, and in which order. Work that finds no room on the link waits in its own record,
// so nothing here blocks. The outbox knows no protocol: each operation carries the function that resumes it.
namespace ibx {

// The largest message that may go to the peer without waiting for its receive. A lingering endpoint has
// reported its sends as done, so backpressure cannot make them wait.
inline size_t eager_limit(const Peer& peer) {
    const Flow& flow = peer.session.flow;
    return flow.backpressure_heard == wire::Backpressure::none || peer.table.lingers ? flow.eager_limit
                                                                                     : kInjectSize;
}

// Whether the outbox can take another request.
inline bool has_room(const Peer& peer, bool is_message) {
    const Session& session = peer.session;
    if (is_message && session.flow.backpressure_heard == wire::Backpressure::refuse_sends) return false;
    return session.queued + session.flow.rma_launched < peer.table.queue_size;
}

// Whether the doorbell may wait: the application says so, or the outbox holds the next request.
inline bool more_follows(const Operation& request) {
    return (request.flags & FI_MORE) || !request.peer->session.requests.empty();
}

// Takes over a started request. `send` runs at once if nothing is ahead of it, and the peer is dialled if
// need be.
void submit(Operation& request, Operation::Resume send) noexcept;

// Lets fi_cancel find a request that has not begun, or a send whose RTS is out.
inline void make_cancellable(Operation& request) noexcept {
    if (request.context && !(request.flags & kIsPart)) request.peer->table.cancellable.add(request);
}
void cancel_queued(Operation& request) noexcept;

// Runs the outbox of each peer that flush_soon() has listed. Every call and every batch of events ends with
// it.
void flush_listed_peers(Scheduler& scheduler) noexcept;
inline void flush_peers(Scheduler& scheduler) noexcept {
    if (!scheduler.to_flush.empty()) flush_listed_peers(scheduler);
}

} // namespace ibx
