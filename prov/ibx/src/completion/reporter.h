#pragma once

#include "completion/completion_queue.h"
#include "completion/counter.h"
#include "completion/event_queue.h"
#include "completion/operation.h"

namespace ibx {

constexpr uint64_t kCompletionLevels = FI_TRANSMIT_COMPLETE | FI_DELIVERY_COMPLETE | FI_MATCH_COMPLETE;
constexpr uint64_t kTransmitReportFlags =
    FI_MSG | FI_TAGGED | FI_RMA | FI_ATOMIC | FI_SEND | FI_READ | FI_WRITE;
constexpr uint64_t kReceiveReportFlags = FI_MSG | FI_TAGGED | FI_RECV | FI_REMOTE_CQ_DATA;

struct Counters {
    Counter* send = nullptr;
    Counter* receive = nullptr;
    Counter* write = nullptr;
    Counter* read = nullptr;
    Counter* remote_write = nullptr;
    Counter* remote_read = nullptr;

    Counter* of_request(uint64_t flags) const {
        return flags & FI_SEND ? send : flags & FI_WRITE ? write : read;
    }
};

// An endpoint's bindings: the queues and counters that report its operations. Any of them may be missing.
struct Reporter {
    // Whether CompletionQueue::kRoomKept operations can end with no entry lost.
    [[gnu::always_inline]] bool has_room() const noexcept {
        return CompletionQueue::all_have_room() || make_room();
    }
    [[gnu::cold]] bool make_room() const noexcept;

    [[gnu::always_inline]] void sent(uint64_t flags, void* context) const {
        if ((flags & FI_COMPLETION) && transmit_queue)
            transmit_queue->push({.op_context = context, .flags = flags & kTransmitReportFlags});
        if (!may_count_requests) [[likely]]
            return;
        if (Counter* counter = counters.of_request(flags)) counter->count(true);
    }
    void request_ended(const Operation& request, int error, std::string_view reason) const noexcept;

    // The entry's flags choose the transmit or the receive side. A failure is reported even where success
    // would not be.
    void failed(const CompletionQueue::Entry& entry, int error, std::string_view reason,
                size_t dropped = 0) const noexcept;
    // A receive has ended with no message: it was cancelled, or it was a probe that missed.
    void unmatched(const Operation& receive, int error, std::string_view reason) const noexcept;

    void report_receives_to(CompletionQueue* queue, Counter* counter) {
        receive_queue = queue;
        counters.receive = counter;
        plain_receive_queue = counter ? nullptr : queue;
    }

    void for_each_wakeup(auto visit) const {
        const auto visit_each = [&](auto*... objects) {
            ((objects && objects->wakeup ? visit(*objects->wakeup) : void()), ...);
        };
        visit_each(transmit_queue, receive_queue, counters.send, counters.receive, counters.write,
                   counters.read, counters.remote_write, counters.remote_read);
    }

    CompletionQueue* transmit_queue = nullptr;
    CompletionQueue* receive_queue = nullptr;
    Counters counters;
    CompletionQueue* plain_receive_queue = nullptr; // `receive_queue`, unless a counter counts receives too
    ReportOrder receive_order;                      // FI_EP_MSG only
    ReportOrder transmit_order;
    bool may_count_requests = true;       // false saves looking at `counters`
    bool orders_requests = false;         // in `transmit_order`
    bool reports_unknown_senders = false; // FI_SOURCE_ERR
    EventQueue* events = nullptr;
    fid* subject = nullptr; // of those events
};

// Counts one operation on each region that a peer's write or atomic has changed.
void count_write(const Regions& regions, std::span<const Target> targets) noexcept;

} // namespace ibx
