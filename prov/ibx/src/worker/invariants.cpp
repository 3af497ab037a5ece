#include "worker/invariants.h"

#ifdef NDEBUG
#error "this file consists of assertions, so it must be built with them"
#endif

namespace ibx {
namespace {

// What the operations of one session add up to.
struct Totals {
    void add(const Operation& operation) {
        const bool is_open = operation.is_request() && !operation.ended;
        unfinished += is_open;
        launched += is_open && operation.launched;
        for_peer += operation.for_peer;
    }

    size_t unfinished = 0, launched = 0, for_peer = 0, unexpected = 0;
};

// Each operation stands in the list that its step names.
size_t check_list(const Peer& peer, const List<Operation>& list, Step first, Step last, Totals& totals) {
    size_t count = 0;
    for (const Operation& operation : list) {
        assert(operation.peer == &peer);
        assert(operation.step >= first && operation.step <= last);
        assert(operation.step != Step::send_tail || count == 0); // nothing comes between a head and its tails
        assert(operation.step != Step::await_transfer || operation.zero_copy);
        assert(operation.step == Step::begin || peer.is_up()); // all else ends with its connection
        totals.add(operation);
        ++count;
    }
    return count;
}

void check_peer(Peer& peer, Totals totals) {
    const Session& session = peer.session;
    const Flow& flow = session.flow;
    const size_t queued = check_list(peer, session.requests, Step::begin, Step::send_tail, totals);
    check_list(peer, session.replies, Step::reply, Step::reply, totals);
    check_list(peer, session.unacknowledged, Step::await_ack, Step::await_ack, totals);
    check_list(peer, session.unconfirmed, Step::await_confirmation, Step::await_confirmation, totals);
    check_list(peer, session.waiting, Step::await_tail, Step::await_transfer, totals);
    assert(queued == session.queued);
    assert(totals.unfinished == session.unfinished);
    assert(totals.launched == flow.rma_launched);
    assert(totals.for_peer == flow.replies_owed);
    assert(totals.unexpected == peer.unexpected);

    const PeerState state = peer.state();
    const bool has_connection = peer.is_up() || state == PeerState::dialling || state == PeerState::accepting;
    assert(bool(session.connection) == has_connection);
    assert(!session.connection || session.connection->owner == &peer);
    assert(state != PeerState::ended || peer.table.is_msg);
    assert(state != PeerState::idle || queued == 0); // a request that waits has somebody dialling for it

    // A message may skip the outbox only while that has nothing to send.
    assert(session.express_limit == 0 ||
           (state == PeerState::connected && queued == 0 && session.replies.empty()));
    assert(flow.nacks_waiting > 0 || flow.ack_to_send == flow.delivered);
    assert(!flow.arriving_receive || !flow.arriving_message);
    assert(flow.messages_confirmed <= flow.messages_sent);
}

// Nothing may still point to the Peer of one that is dormant.
void check_dormant(const PeerTable& table, const std::unordered_map<const Peer*, Totals>& referred_to) {
    size_t count = 0;
    for (size_t cursor = 0; DormantPeer* peer = table.dormant.next(cursor); ++count) {
        assert(peer->table == &table && !table.is_msg);
        assert(table.dormant.find(peer->name) == peer && !table.find_awake(peer->name));
        for (const Address& alias : peer->aliases())
            assert(table.dormant.find(alias) == peer && !table.find_awake(alias));
        assert(!peer->link || peer->link->owner == peer->as_owner());
    }
    assert(count == table.dormant.size());
    assert(referred_to.size() == table.all.size());
    for (const Peer* peer : table.routes) assert(!peer || referred_to.contains(peer));
}

void check_endpoint(Endpoint& endpoint) {
    std::unordered_map<const Peer*, Totals> totals;
    size_t messages = 0, bytes = 0;
    const auto count = [&](const Unexpected& message) {
        assert(message.stored <= message.room);
        assert(message.form != Unexpected::Form::rts || message.peer->is_up());
        ++totals[message.peer].unexpected;
        ++messages;
        bytes += message.form == Unexpected::Form::payload ? message.room : 0;
    };
    for (const auto& [context, message] : endpoint.matcher.claimed) count(*message);
    for (const Inbox& inbox : endpoint.matcher.inboxes) {
        for (const Unexpected& message : inbox.unexpected.arrivals()) count(message);
        inbox.posted.for_each([&](const Operation& receive) {
            assert(receive.role == Role::receive && receive.step == Step::posted);
            if (receive.peer) totals.try_emplace(receive.peer);
            for (const Unexpected& message : inbox.unexpected.arrivals()) {
                const bool matches = ((message.tag ^ receive.tag()) & ~receive.as_receive().ignore) == 0;
                assert(!matches || (receive.peer && receive.peer != message.peer));
            }
        });
    }
    assert(messages == endpoint.matcher.budget.messages() && bytes == endpoint.matcher.budget.bytes());

    for (const ReportOrder* order : {&endpoint.reporter.transmit_order, &endpoint.reporter.receive_order}) {
        assert(order->empty() || !order->front().ended); // or it would have been reported
        for (const Operation& operation : *order) {
            if (operation.step == Step::await_turn) totals[operation.peer].add(operation);
        }
    }
    for (Peer& peer : endpoint.peers.all) check_peer(peer, totals[&peer]);
    for (const auto& [name, peer] : endpoint.peers.by_name) assert(&peer->table == &endpoint.peers);
    check_dormant(endpoint.peers, totals);
}

} // namespace

void check_invariants(Worker& worker) {
    for (Endpoint& endpoint : worker.endpoints) check_endpoint(endpoint);
}

} // namespace ibx
