#include "worker/endpoint.h"

#include "protocol/receive.h"
#include "session/loss.h"

namespace ibx {

Endpoint::~Endpoint() {
    stop_reporting(true);
    for (Peer& peer : peers.all) fail_operations(peer, FI_ECANCELED, "the endpoint was closed");
    matcher.drop_all();
    for (Peer& peer : peers.all) destroy(peer);
}

void Endpoint::take_over(Endpoint& unused, const FdSet& upkeep_fds) noexcept {
    assert(unused.peers.all.empty() && peers.is_msg == unused.peers.is_msg);
    reporter.orders_requests = unused.reporter.orders_requests;
    reporter.reports_unknown_senders = unused.reporter.reports_unknown_senders;
    reporter.subject = unused.reporter.subject;
    peers.ordering = unused.peers.ordering;
    peers.queue_size = unused.peers.queue_size;
    peers.may_use_shared_memory = unused.peers.may_use_shared_memory;
    peers.gpu.policy = unused.peers.gpu.policy;
    peers.name = unused.peers.name;
    peers.intake = unused.peers.intake;
    peers.gate.copy_token(unused.peers.gate);
    if (unused.peers.listeners) peers.listeners.emplace(std::move(*unused.peers.listeners), upkeep_fds);
    matcher.min_multi_receive = unused.matcher.min_multi_receive;
}

void Endpoint::stop_reporting(bool but_for_receives) noexcept {
    peers.closing = true;
    for (Peer& peer : peers.all) end_tenancy(peer);
    for (size_t cursor = 0; DormantPeer* peer = peers.dormant.next(cursor);) end_tenancy(*peer);
    reporter.transmit_queue = nullptr;
    if (!but_for_receives) reporter.report_receives_to(nullptr, nullptr);
    reporter.counters = {.receive = reporter.counters.receive};
    matcher.fail_receives(nullptr, FI_ECANCELED, {});
}

void Endpoint::stop_reporting(Half half) noexcept {
    Counters& counters = reporter.counters;
    if (half == Half::transmit) {
        reporter.transmit_queue = nullptr;
        counters.send = counters.write = counters.read = nullptr;
        return;
    }
    for (Peer& peer : peers.all) end_tenancy(peer);
    for (size_t cursor = 0; DormantPeer* peer = peers.dormant.next(cursor);) end_tenancy(*peer);
    reporter.report_receives_to(nullptr, nullptr);
    counters.remote_write = counters.remote_read = nullptr;
    matcher.fail_receives(nullptr, FI_ECANCELED, {});
    matcher.ended = false; // the context may be opened again
    discard_claimed();
}

// Otherwise a large one's sender would wait for ever, and a later claim with the same context would get it.
void Endpoint::discard_claimed() noexcept try {
    while (!matcher.claimed.empty()) {
        Operation& discard = peers.operations.take(Role::receive, FI_RECV | FI_TAGGED | FI_CLAIM | FI_DISCARD,
                                                   matcher.claimed.begin()->first, nullptr);
        discard.buffer = Buffer();
        receive_claimed(matcher, discard);
    }
} catch (const std::bad_alloc&) { // the rest go when the index closes
}

void Endpoint::on_merged(Peer& from, Peer& to) {
    matcher.redirect(from, to);
    if (to.unexpected > 0) rematch_receives(matcher, to);
}

bool Endpoint::is_awaited(const Peer& peer) noexcept {
    return matcher.inbox(false).posted.oldest_from(peer) || matcher.inbox(true).posted.oldest_from(peer);
}

} // namespace ibx
