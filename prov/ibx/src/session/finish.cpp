#include "session/finish.h"

namespace ibx {
namespace {

using Entry = CompletionQueue::Entry;

void report_receive(Operation& receive, int error, std::string_view reason) {
    if (receive.flags & kIsPart) return receive.compound().end_part(receive, error);
    const PeerTable& table = receive.peer->table;
    Operation* const whole = receive.as_receive().parent;
    const bool last_slice = whole && --whole->as_receive().multi.slices == 0 && whole->step != Step::posted;
    const bool releases = last_slice && !whole->as_receive().multi.cancelled;

    const Entry entry{.op_context = receive.context,
                      .flags = (receive.flags & kReceiveReportFlags) | (releases ? FI_MULTI_RECV : 0),
                      .len = error ? 0 : receive.wanted(),
                      .buf = whole ? receive.buffer.front().start : nullptr,
                      .data = receive.data,
                      .tag = receive.tag()};
    if (error) {
        table.reporter.failed(entry, error, reason);
    } else if (receive.length > entry.len) {
        table.reporter.failed(entry, FI_ETRUNC, "the message is longer than the receive's buffer",
                              receive.length - entry.len);
    } else {
        report_received(table.reporter, *receive.peer, releases || (receive.flags & FI_COMPLETION), entry);
    }

    if (!last_slice) return;
    if (!releases) table.reporter.unmatched(*whole, FI_ECANCELED, "the receive was cancelled");
    table.operations.give_back(*whole);
}

[[gnu::always_inline]] inline void report_served_now(Peer& peer, uint64_t flags, uint64_t data,
                                                     size_t length) {
    EndpointCounts& counts = peer.table.counts;
    const Reporter& reporter = peer.table.reporter;
    ++(flags & FI_ATOMIC ? counts.served_atomics : counts.served_rma_ops);
    if ((flags & FI_REMOTE_CQ_DATA) && reporter.receive_queue)
        push_from(peer, {.flags = flags, .len = length, .data = data});
    Counter* counter =
        flags & FI_REMOTE_WRITE ? reporter.counters.remote_write : reporter.counters.remote_read;
    if (counter) counter->count(true);
}

void report(Operation& operation, int error, std::string_view reason) {
    Peer& peer = *operation.peer;
    if (operation.is_request()) {
        peer.table.reporter.request_ended(operation, error, reason);
    } else if (operation.role == Role::receive) {
        report_receive(operation, error, reason);
    } else if (operation.role != Role::answer && !error) {
        if (operation.role == Role::serve_write) count_write(peer.table.regions, operation.targets);
        report_served_now(peer, operation.flags, operation.data, operation.length);
    }
    operation.role = Role::answer;
}

void recycle(Operation& operation) {
    operation.peer->session.flow.replies_owed -= operation.for_peer;
    operation.peer->table.operations.give_back(operation);
}

// A failure that had to wait has kept no text. It gets that of its status, or of the failure that ends the
// wait.
void report_in_turn(ReportOrder& order, int error, std::string_view reason) {
    while (!order.empty() && order.front().ended) {
        Operation& next = order.pop_front();
        const bool has_status = next.status != wire::Status::ok && next.error == error_of(next.status);
        report(next, next.error, has_status ? describe(next.status) : next.error == error ? reason : "");
        if (next.step == Step::await_turn) recycle(next);
    }
}

[[gnu::noinline]] void report_served_in_turn(Peer& peer, uint64_t flags, uint64_t data, size_t length) {
    Operation& service = peer.table.operations.take(Role::serve_write, flags, nullptr, &peer).start(length);
    service.data = data;
    service.targets.clear(); // their counters have been told
    peer.table.reporter.receive_order.push_back(service);
    finish(service);
}

// The GPU lets go of the memory before the report.
[[gnu::noinline]] void conclude_on_gpu(Operation& operation, int error, std::string_view reason) {
    const std::string failure = std::move(operation.gpu_work->failure);
    operation.gpu_work.reset();
    conclude(operation, failure.empty() ? error : FI_EIO, failure.empty() ? reason : failure);
}

// FI_ECANCELED is not for what the peer may carry out after the report.
int early_outcome(const Operation& request) {
    if (request.ended) return request.error;
    const bool goes_on = request.peer->table.lingers && request.status == wire::Status::ok;
    if (request.is_queued() && !goes_on) return FI_ECANCELED;
    if (request.is_queued() && request.role == Role::send && !(request.flags & kCompletionLevels)) return 0;
    return request.role == Role::read || request.rts == Rts::open ? FI_ECANCELED : FI_ECONNABORTED;
}

} // namespace

void push_from(Peer& source, const Entry& entry) noexcept {
    const bool is_unknown = source.source_id == FI_ADDR_NOTAVAIL && source.table.addresses;
    source.table.reporter.receive_queue->push_from(entry, source.source_id, source.tenancy,
                                                   is_unknown ? describe_unknown_sender(source) : nullptr);
}

void report_served(Peer& peer, uint64_t flags, uint64_t data, size_t length) noexcept {
    if ((flags & FI_REMOTE_CQ_DATA) && !peer.table.reporter.receive_order.empty())
        return report_served_in_turn(peer, flags, data, length);
    report_served_now(peer, flags, data, length);
}

void report_requests_early(Peer& peer) noexcept {
    Reporter& reporter = peer.table.reporter;
    const auto report_early = [&](const Operation& request) {
        const int error = early_outcome(request);
        constexpr char kMayGoOn[] =
            "this side shut the connection down, and the peer may still carry this out";
        reporter.request_ended(request, error, error == FI_ECONNABORTED ? kMayGoOn : kShutDown);
    };
    for (const Operation& request : reporter.transmit_order) report_early(request);
    for (const List<Operation>* list : peer.session.lists()) {
        for (const Operation& operation : *list) {
            if (operation.is_request() && !operation.is_in_order()) report_early(operation);
        }
    }
    reporter.transmit_queue = nullptr;
    reporter.counters.send = reporter.counters.write = reporter.counters.read = nullptr;
}

void conclude(Operation& operation, int error, std::string_view reason) noexcept {
    if (operation.ended) return;
    if (operation.gpu_work) [[unlikely]]
        return conclude_on_gpu(operation, error, reason);
    PeerTable& table = operation.peer->table;
    table.operations.drop_zero_copy(operation);
    table.operations.serving.remove(operation);
    table.cancellable.remove(operation);
    if (operation.is_request()) retire_and_resume(operation);
    if (!error && operation.status != wire::Status::ok) {
        error = error_of(operation.status);
        reason = describe(operation.status);
    }
    if (!operation.is_in_order()) [[likely]]
        return report(operation, error, reason);
    operation.ended = true;
    operation.error = error;
    report_in_turn(operation.is_request() ? table.reporter.transmit_order : table.reporter.receive_order,
                   error, reason);
}

void finish(Operation& operation, int error, std::string_view reason) noexcept {
    List<Operation>::remove(operation);
    conclude(operation, error, reason);
    if (!operation.is_in_order()) [[likely]]
        return recycle(operation);
    operation.step = Step::await_turn;
}

} // namespace ibx
