#include "session/finish.h"

#include "protocol/collective.h"
#include "wire/frame.h"

namespace ibx {
namespace {

using Entry = CompletionQueue::Entry;

// A failure is reported even where success would not be.
void report_failure(CompletionQueue* queue, Counter* counter, const Entry& entry, int error, size_t dropped,
                    std::string_view reason) {
    if (queue) queue->push_error(entry, error, dropped, reason);
    if (counter) counter->count(false);
}

void report_request(const Operation& request, int error, std::string_view reason) {
    Endpoint& endpoint = request.peer->endpoint;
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

[[gnu::always_inline]] inline void report_served_now(Peer& peer, uint64_t flags, uint64_t data,
                                                     size_t length) {
    Endpoint& endpoint = peer.endpoint;
    ++(flags & FI_ATOMIC ? endpoint.counts.served_atomics : endpoint.counts.served_rma_ops);
    if ((flags & FI_REMOTE_CQ_DATA) && endpoint.receive_queue) {
        push_from(peer, {.flags = flags, .len = length, .data = data});
    }
    if (Counter* counter =
            flags & FI_REMOTE_WRITE ? endpoint.counters.remote_write : endpoint.counters.remote_read) {
        counter->count(true);
    }
}

void report(Operation& operation, int error, std::string_view reason) {
    if (operation.is_local_request()) {
        retire(operation);
        report_request(operation, error, reason);
    } else if (operation.role == Role::receive) {
        conclude_receive(operation, error, reason);
    } else if (operation.role != Role::answer && !error) {
        if (operation.role == Role::serve_write)
            operation.peer->endpoint.engine.regions.count_write(operation.targets);
        report_served_now(*operation.peer, operation.flags, operation.data, operation.length);
    }
    operation.role = Role::answer;
}

void recycle(Operation& operation) {
    operation.peer->session.replies_owed -= operation.for_peer;
    operation.peer->endpoint.engine.operations.give_back(operation);
}

// No words are kept for a failure that waits. Its cause is its status, or the one that ends the wait.
void report_in_turn(ReportOrder& order, int error, std::string_view reason) {
    while (!order.empty() && order.front().ended) {
        Operation& next = order.pop_front();
        const bool has_status = next.status != wire::Status::ok && next.error == error_of(next.status);
        report(next, next.error, has_status ? describe(next.status) : next.error == error ? reason : "");
        if (next.step == Step::await_turn) recycle(next);
    }
}

[[gnu::noinline]] void report_served_in_turn(Peer& peer, uint64_t flags, uint64_t data, size_t length) {
    Operation& service = Operations::start(
        peer.endpoint.engine.operations.take(Role::serve_write, flags, nullptr, &peer), length);
    service.data = data;
    service.targets.clear(); // their counters have been told
    peer.endpoint.receive_order.push_back(service);
    finish(service);
}

const std::shared_ptr<const Stranger>* describe_stranger(Peer& peer) noexcept try {
    const Endpoint& endpoint = peer.endpoint;
    if (!peer.stranger) {
        Stranger stranger{endpoint.addresses->weak_from_this(), {peer.name}, endpoint.reports_strangers};
        stranger.names.insert(stranger.names.end(), peer.aliases.begin(), peer.aliases.end());
        peer.stranger = std::make_shared<const Stranger>(std::move(stranger));
    }
    return &peer.stranger;
} catch (const std::bad_alloc&) {
    return nullptr;
}

} // namespace

void push_from(Peer& source, const Entry& entry) noexcept {
    const bool is_stranger = source.source_id == FI_ADDR_NOTAVAIL && source.endpoint.addresses;
    source.endpoint.receive_queue->push_from(entry, source.source_id,
                                             is_stranger ? describe_stranger(source) : nullptr);
}

void report_served(Peer& peer, uint64_t flags, uint64_t data, size_t length) noexcept {
    if ((flags & FI_REMOTE_CQ_DATA) && !peer.endpoint.receive_order.empty())
        return report_served_in_turn(peer, flags, data, length);
    report_served_now(peer, flags, data, length);
}

void report_loss(Endpoint& endpoint, uint64_t direction, int error, std::string_view reason) noexcept {
    const bool sent = direction == FI_SEND;
    report_failure(sent ? endpoint.transmit_queue : endpoint.receive_queue,
                   sent ? endpoint.counters.send : endpoint.counters.receive, {.flags = direction}, error, 0,
                   reason);
}

void report_requests_early(Peer& peer) noexcept {
    Endpoint& endpoint = peer.endpoint;
    const auto report_early = [](const Operation& request) {
        const bool asks_more =
            request.role != Role::send || request.status != wire::Status::ok ||
            (request.flags & (FI_TRANSMIT_COMPLETE | FI_DELIVERY_COMPLETE | FI_MATCH_COMPLETE));
        const int error = request.ended                       ? request.error
                          : request.is_queued() && !asks_more ? 0
                                                              : FI_ECANCELED;
        report_request(request, error, "this side shut the connection down");
    };
    for (const Operation& request : endpoint.transmit_order) report_early(request);
    for (const List<Operation>* list : peer.lists()) {
        for (const Operation& operation : *list) {
            if (operation.is_local_request() && !operation.is_in_order()) report_early(operation);
        }
    }
    endpoint.transmit_queue = nullptr;
    endpoint.counters.send = endpoint.counters.write = endpoint.counters.read = nullptr;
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
    if (operation.ended) return;
    Endpoint& endpoint = operation.peer->endpoint;
    endpoint.engine.operations.drop_direct(operation);
    endpoint.engine.serving.remove(operation);
    endpoint.cancellable.remove(operation);
    if (!error && operation.status != wire::Status::ok) {
        error = error_of(operation.status);
        reason = describe(operation.status);
    }
    if (!operation.is_in_order()) [[likely]]
        return report(operation, error, reason);
    operation.ended = true;
    operation.error = error;
    report_in_turn(operation.is_local_request() ? endpoint.transmit_order : endpoint.receive_order, error,
                   reason);
}

void finish(Operation& operation, int error, std::string_view reason) noexcept {
    List<Operation>::remove(operation);
    conclude(operation, error, reason);
    if (!operation.is_in_order()) [[likely]]
        return recycle(operation);
    operation.step = Step::await_turn;
}

} // namespace ibx
