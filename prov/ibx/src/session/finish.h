#pragma once

#include "worker/worker.h"

// Ending operations, and telling the application.
namespace ibx {

constexpr uint64_t kTransmitReportFlags =
    FI_MSG | FI_TAGGED | FI_RMA | FI_ATOMIC | FI_SEND | FI_READ | FI_WRITE;
constexpr uint64_t kReceiveReportFlags = FI_MSG | FI_TAGGED | FI_RECV | FI_REMOTE_CQ_DATA;

constexpr uint64_t data_flag(uint8_t frame_flags) {
    return frame_flags & wire::kHasData ? FI_REMOTE_CQ_DATA : 0;
}

constexpr uint8_t frame_data_flag(uint64_t flags) { return flags & FI_REMOTE_CQ_DATA ? wire::kHasData : 0; }

inline Counter* transmit_counter(const Counters& counters, uint64_t flags) {
    return flags & FI_SEND ? counters.send : flags & FI_WRITE ? counters.write : counters.read;
}

[[gnu::always_inline]] inline void report_sent(Endpoint& endpoint, uint64_t flags, void* context) {
    if ((flags & FI_COMPLETION) && endpoint.transmit_queue) {
        endpoint.transmit_queue->push({.op_context = context, .flags = flags & kTransmitReportFlags});
    }
    if (Counter* counter = transmit_counter(endpoint.counters, flags)) counter->count(true);
}

// Adds an entry with its source to the endpoint's receive queue, which there must be.
void push_from(Peer& source, const CompletionQueue::Entry& entry) noexcept;

[[gnu::always_inline]] inline void report_received(Peer& peer, bool wanted,
                                                   const CompletionQueue::Entry& entry) {
    Endpoint& endpoint = peer.endpoint;
    if (CompletionQueue* queue = wanted ? endpoint.receive_queue : nullptr) {
        if (queue->takes_directly()) [[likely]] {
            queue->push_directly(entry);
        } else {
            // A copy, so that the other branch can keep the entry in registers.
            push_from(peer, {entry.op_context, entry.flags, entry.len, entry.buf, entry.data, entry.tag});
        }
    }
    if (endpoint.counters.receive) endpoint.counters.receive->count(true);
}

// A peer's RMA or atomic has been carried out here. `flags` are those of its completion, if it has one.
// With CQ data it may need an operation, which must have been reserved.
void report_served(Peer& peer, uint64_t flags, uint64_t data, size_t length) noexcept;

// Messages are missing that no open operation stands for. `direction` is FI_SEND or FI_RECV.
void report_loss(Endpoint& endpoint, uint64_t direction, int error, std::string_view reason) noexcept;

// The application lets go of a connection that still has its requests to deliver. Each is reported now, as a
// success if no more was asked than that its buffer be free, and nothing is later.
void report_requests_early(Peer& peer) noexcept;

// A receive has ended with no message: cancelled, or a probe that missed.
void report_unmatched(Endpoint& endpoint, const Operation& receive, int error,
                      std::string_view reason) noexcept;

// Reports a started operation that is in no list: the failure given, else its own status, else success.
// The record stays, with the role of an answer. In a ReportOrder, all this waits for the operation's turn.
void conclude(Operation& operation, int error = 0, std::string_view reason = {}) noexcept;

// Concludes a started operation, wherever it is, and recycles it.
void finish(Operation& operation, int error = 0, std::string_view reason = {}) noexcept;

// Takes one of this side's requests off its peer's books.
inline void retire(const Operation& request) {
    Peer& peer = *request.peer;
    --peer.unfinished;
    peer.session.rma_launched -= request.launched;
    // A fence may be waiting, or a caller that was refused.
    if (!peer.requests.empty() || peer.refused != Peer::Refused::nothing)
        peer.endpoint.engine.flush_soon(peer);
}

// finish(), in fewer steps, for one of this side's requests that has succeeded.
[[gnu::always_inline]] inline void finish_request(Operation& request) noexcept {
    if (request.is_in_order()) [[unlikely]]
        return finish(request);
    Endpoint& endpoint = request.peer->endpoint;
    List<Operation>::remove(request);
    endpoint.engine.operations.drop_direct(request);
    retire(request);
    report_sent(endpoint, request.flags, request.context);
    endpoint.engine.operations.give_back(request);
}

} // namespace ibx
