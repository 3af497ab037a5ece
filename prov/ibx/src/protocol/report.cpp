#include "protocol/report.h"

#include "protocol/collective.h"
#include "protocol/frame.h"

namespace ibx {
namespace {

using Entry = CompletionQueue::Entry;

// A failure is reported even where success would not be.
void report_failure(CompletionQueue* queue, Counter* counter, const Entry& entry, int error, size_t dropped,
                    std::string_view reason) {
    if (queue) queue->push_error(entry, error, dropped, reason);
    if (counter) counter->count(false);
}

void conclude_request(Operation& request, int error, std::string_view reason) {
    Endpoint& endpoint = request.peer->endpoint;
    retire(request);
    if (request.flags & kPartOfCollective) return Collective::end_part(request, error);
    if (!error) return report_sent(endpoint, request.flags, request.context);

    const uint64_t flags = request.flags & kTransmitReportFlags;
    const Entry entry{
        .op_context = request.context, .flags = flags, .tag = flags & FI_TAGGED ? request.tag : 0};
    report_failure(endpoint.transmit_queue, transmit_counter(endpoint.counters, flags), entry, error, 0,
                   reason);
}

void conclude_receive(Operation& receive, int error, std::string_view reason) {
    if (receive.flags & kPartOfCollective) return Collective::end_part(receive, error);
    Endpoint& endpoint = receive.peer->endpoint;
    Operation* const whole = receive.parent;
    const bool last_slice = whole && --whole->slices == 0 && whole->step != Step::posted;
    const bool releases = last_slice && whole->status == wire::Status::ok;
    const Entry entry{.op_context = receive.context,
                      .flags = (receive.flags & kReceiveReportFlags) | (releases ? FI_MULTI_RECV : 0),
                      .len = error ? 0 : receive.wanted(),
                      .buf = whole ? receive.buffer.front().start : nullptr,
                      .data = receive.data,
                      .tag = receive.tag};

    if (error) {
        report_failure(endpoint.receive_queue, endpoint.counters.receive, entry, error, 0, reason);
    } else if (receive.length > entry.len) {
        report_failure(endpoint.receive_queue, endpoint.counters.receive, entry, FI_ETRUNC,
                       receive.length - entry.len, "the message is longer than the receive's buffer");
    } else {
        report_received(*receive.peer, releases || (receive.flags & FI_COMPLETION), entry);
    }

    if (!last_slice) return;
    if (!releases) report_unmatched(endpoint, *whole, FI_ECANCELED, "the receive was cancelled");
    endpoint.engine.operations.give_back(*whole);
}

void conclude_service(Operation& service, int error) {
    Peer& peer = *service.peer;
    peer.endpoint.engine.serving.remove(service);
    if (error) return;
    if (service.role == Role::serve_write) peer.endpoint.engine.regions.count_write(service.targets);
    report_served(peer, service.flags, service.data, service.length);
}

} // namespace

void report_served(Peer& peer, uint64_t flags, uint64_t data, size_t length) noexcept {
    Endpoint& endpoint = peer.endpoint;
    ++(flags & FI_ATOMIC ? endpoint.counts.served_atomics : endpoint.counts.served_rma_ops);
    if ((flags & FI_REMOTE_CQ_DATA) && endpoint.receive_queue) {
        endpoint.receive_queue->push({.flags = flags, .len = length, .data = data}, peer.address);
    }
    if (Counter* counter =
            flags & FI_REMOTE_WRITE ? endpoint.counters.remote_write : endpoint.counters.remote_read) {
        counter->count(true);
    }
}

void report_unmatched(Endpoint& endpoint, const Operation& receive, int error,
                      std::string_view reason) noexcept {
    if (receive.flags & kPartOfCollective) return Collective::end_part(receive, error);
    const Entry entry{.op_context = receive.context,
                      .flags = receive.flags & (FI_MSG | FI_TAGGED | FI_RECV | FI_MULTI_RECV),
                      .tag = receive.tag};
    Counter* counter = receive.flags & FI_PEEK ? nullptr : endpoint.counters.receive;
    report_failure(endpoint.receive_queue, counter, entry, error, 0, reason);
}

void conclude(Operation& operation, int error, std::string_view reason) noexcept {
    operation.peer->endpoint.engine.operations.drop_direct(operation);
    if (!error && operation.status != wire::Status::ok) {
        error = error_of(operation.status);
        reason = describe(operation.status);
    }
    if (operation.is_local_request()) {
        conclude_request(operation, error, reason);
    } else if (operation.role == Role::receive) {
        conclude_receive(operation, error, reason);
    } else if (operation.role != Role::answer) {
        conclude_service(operation, error);
    }
    operation.role = Role::answer;
}

void finish(Operation& operation, int error, std::string_view reason) noexcept {
    List<Operation>::remove(operation);
    conclude(operation, error, reason);
    operation.peer->session.replies_owed -= operation.for_peer;
    operation.peer->endpoint.engine.operations.give_back(operation);
}

} // namespace ibx
