#include "session/peer_table.h"

#include <algorithm>

#include "protocol/receive.h"
#include "support/failure.h"

namespace ibx {
namespace {

fi_addr_t address_of(const Peer& peer) {
    const AddressTable* table = peer.endpoint.addresses;
    if (!table) return FI_ADDR_NOTAVAIL;
    fi_addr_t lowest = table->find(peer.name);
    for (const Address& alias : peer.aliases) lowest = std::min(lowest, table->find(alias));
    return lowest;
}

void set_address(Peer& peer, fi_addr_t address) {
    peer.address = address;
    peer.source_id = address == FI_ADDR_NOTAVAIL ? address : peer.endpoint.addresses->source_id(address);
}

void add_alias(Peer& peer, const Address& name) {
    if (std::find(peer.aliases.begin(), peer.aliases.end(), name) == peer.aliases.end())
        peer.aliases.push_back(name);
    peer.endpoint.peers_by_name[name] = &peer;
    set_address(peer, address_of(peer));
    peer.stranger.reset();
}

void forget_name(Peer& peer, const Address& name) {
    if (find_peer(peer.endpoint, name) == &peer) peer.endpoint.peers_by_name.erase(name);
}

} // namespace

Peer& add_peer(Endpoint& endpoint, const Address& name) {
    auto peer = std::make_unique<Peer>(endpoint, name, endpoint.engine.timers);
    set_address(*peer, address_of(*peer));
    endpoint.peers_by_name[name] = peer.get();
    endpoint.peers.push_back(*peer);
    return *peer.release();
}

Peer* find_peer(const Endpoint& endpoint, const Address& name) {
    const auto found = endpoint.peers_by_name.find(name);
    return found == endpoint.peers_by_name.end() ? nullptr : found->second;
}

Peer& route(Endpoint& endpoint, fi_addr_t address) {
    if (Peer* known = endpoint.known_route(address)) return *known;
    if (endpoint.connected_type) fail(FI_ENOTCONN, "the endpoint is not connected; wait for FI_CONNECTED");
    const Address* name = endpoint.addresses->at(address);
    if (!name)
        fail(FI_EINVAL, "address ", address, " is not in the address vector; use one from fi_av_insert");

    if (address >= endpoint.routes.size()) endpoint.routes.resize(address + 1);
    Peer* peer = find_peer(endpoint, *name);
    if (peer && peer->name.token() == Token::none) set_token(*peer, name->token());
    return *(endpoint.routes[address] = peer ? peer : &add_peer(endpoint, *name));
}

void set_token(Peer& peer, Token token) noexcept {
    peer.name = peer.name.with_token(token);
    peer.stranger.reset();
}

void on_address_inserted(Endpoint& endpoint, const Address& name, fi_addr_t address) noexcept {
    if (Peer* peer = find_peer(endpoint, name)) {
        set_address(*peer, std::min(peer->address, address));
        peer->removed = false;
        if (name.token() != Token::none) set_token(*peer, name.token());
    }
}

void on_address_removed(Endpoint& endpoint, const Address& name, fi_addr_t address) noexcept {
    if (address < endpoint.routes.size()) endpoint.routes[address] = nullptr;
    Peer* peer = find_peer(endpoint, name);
    if (!peer) return;
    set_address(*peer, address_of(*peer));
    if (peer->address != FI_ADDR_NOTAVAIL) return;
    peer->removed = true;
    fail_receives(endpoint, peer, FI_ECANCELED, "the receive's source was removed from the address vector");
    endpoint.engine.flush_soon(*peer);
    destroy_if_unused(*peer);
}

void learn_own_name(Peer& peer, const Address& name) {
    Peer* other = find_peer(peer.endpoint, name);
    if (other == &peer || (other && other->state == PeerState::connected)) return;
    other ? merge(*other, peer) : add_alias(peer, name);
}

void merge(Peer& from, Peer& to) {
    Endpoint& endpoint = from.endpoint;
    from.connection.reset();
    from.close_probes();
    from.state = PeerState::idle;
    endpoint.engine.set_timer(from, kNever);
    add_alias(to, from.name);
    for (const Address& alias : std::exchange(from.aliases, {})) add_alias(to, alias);
    set_address(from, FI_ADDR_NOTAVAIL);
    if (to.name.token() == Token::none) set_token(to, from.name.token());
    merge_tallies(from, to);
    std::replace(endpoint.routes.begin(), endpoint.routes.end(), &from, &to);

    while (!from.requests.empty()) {
        Operation& request = from.requests.pop_front();
        request.peer = &to;
        to.requests.push_back(request);
    }
    to.queued += from.queued;
    to.unfinished += std::exchange(from.queued, 0);
    from.unfinished = 0;

    const auto adopt = [&](Unexpected& message) {
        if (message.peer == &from) message.peer = &to;
    };
    for (const auto& [context, message] : endpoint.claimed) adopt(*message);
    const bool had_unexpected = from.unexpected > 0;
    to.unexpected += std::exchange(from.unexpected, 0);
    for (Inbox& inbox : endpoint.inboxes) {
        if (had_unexpected) {
            for (Unexpected& message : inbox.unexpected.arrivals()) adopt(message);
            inbox.unexpected.forget_indexes();
        }
        inbox.posted.redirect(from, to);
        if (to.unexpected > 0) rematch_receives(inbox, to);
    }
    endpoint.engine.flush_soon(to);
}

void destroy_if_unused(Peer& peer) noexcept {
    if (peer.state == PeerState::idle && peer.address == FI_ADDR_NOTAVAIL && peer.unexpected == 0 &&
        peer.at_rest() && !peer.tally.owes_notice() && !peer.endpoint.connected_type) {
        destroy(peer);
    }
}

void destroy(Peer& peer) noexcept {
    forget_name(peer, peer.name);
    for (const Address& alias : peer.aliases) forget_name(peer, alias);
    delete &peer;
}

} // namespace ibx
