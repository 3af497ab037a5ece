#include "session/merge.h"

#include "session/tally.h"

namespace ibx {
namespace {

void add_alias(Peer& peer, const Address& name) {
    if (std::ranges::count(peer.aliases, name) == 0) peer.aliases.push_back(name);
    peer.table.by_name[name] = &peer;
    look_up_address(peer);
    peer.unknown_sender.reset();
}

} // namespace

void learn_own_name(Peer& peer, const Address& name) {
    Peer* other = peer.table.find(name);
    if (!other) return add_alias(peer, name);
    if (other != &peer && other->state() != PeerState::connected) merge(*other, peer);
}

void merge(Peer& from, Peer& to) {
    from.close_connections();
    from.transition(PeerEvent::hang_up);
    set_timer(from, kNever);

    add_alias(to, from.name);
    for (const Address& alias : std::exchange(from.aliases, {})) add_alias(to, alias);
    set_address(from, FI_ADDR_NOTAVAIL);
    if (to.name.token() == Token::none) set_token(to, from.name.token());
    merge_tallies(from, to);
    reroute(to, from, &to);

    for (Operation& request : from.session.requests) {
        from.session.retire(request);
        request.peer = &to;
        to.session.track(request);
        to.session.requests.move_to_back(request);
    }
    to.session.queued += std::exchange(from.session.queued, 0);
    from.table.observer.on_merged(from, to);
    flush_soon(to);
}

} // namespace ibx
