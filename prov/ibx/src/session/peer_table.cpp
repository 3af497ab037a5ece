#include "session/peer_table.h"

#include "support/failure.h"

namespace ibx {
namespace {

void forget_name(Peer& peer, const Address& name) {
    if (peer.table.find(name) == &peer) peer.table.by_name.erase(name);
}

} // namespace

PeerTable::PeerTable(const WorkerParts& parts, Reporter& bindings, PeerObserver& endpoint, bool msg_type,
                     const AuthKey& key)
    : WorkerParts(parts),
      reporter(bindings),
      observer(endpoint),
      route_mask(msg_type ? 0 : ~fi_addr_t{0}),
      is_msg(msg_type),
      gate(msg_type, key) {}

Peer& PeerTable::add(const Address& peer_name) {
    auto peer = std::make_unique<Peer>(*this, peer_name, scheduler.timers);
    look_up_address(*peer);
    by_name[peer_name] = peer.get();
    all.push_back(*peer);
    return *peer.release();
}

Peer* PeerTable::find(const Address& peer_name) const {
    const auto found = by_name.find(peer_name);
    return found == by_name.end() ? nullptr : found->second;
}

Peer& PeerTable::route(fi_addr_t address) {
    if (Peer* known = known_route(address)) return *known;
    if (is_msg) fail(FI_ENOTCONN, "the endpoint is not connected; wait for FI_CONNECTED");
    const Address* peer_name = addresses->at(address);
    if (!peer_name)
        fail(FI_EINVAL, "address ", address, " is not in the address vector; use one from fi_av_insert");
    if (address >= routes.size()) routes.resize(address + 1);
    Peer* peer = find(*peer_name);
    if (peer && peer->name.token() == Token::none) set_token(*peer, peer_name->token());
    return *(routes[address] = peer ? peer : &add(*peer_name));
}

void PeerTable::on_address_inserted(const Address& peer_name, fi_addr_t address) const noexcept {
    Peer* peer = find(peer_name);
    if (!peer) return;
    set_address(*peer, std::min(peer->address, address));
    peer->removed = false;
    if (peer_name.token() != Token::none) set_token(*peer, peer_name.token());
}

void PeerTable::on_address_removed(const Address& peer_name, fi_addr_t address) noexcept {
    if (address < routes.size()) routes[address] = nullptr;
    Peer* peer = find(peer_name);
    if (!peer) return;
    look_up_address(*peer);
    if (peer->address != FI_ADDR_NOTAVAIL) return;
    peer->removed = true;
    observer.on_source_lost(peer, FI_ECANCELED, "the receive's source was removed from the address vector");
    flush_soon(*peer);
    destroy_if_unused(*peer);
}

void set_token(Peer& peer, Token token) noexcept {
    peer.name = peer.name.with_token(token);
    peer.unknown_sender.reset();
}

const std::shared_ptr<const UnknownSender>* describe_unknown_sender(Peer& peer) noexcept try {
    if (!peer.unknown_sender) {
        UnknownSender sender{
            peer.table.addresses->weak_from_this(), {peer.name}, peer.table.reporter.reports_unknown_senders};
        sender.names.insert(sender.names.end(), peer.aliases.begin(), peer.aliases.end());
        peer.unknown_sender = std::make_shared<const UnknownSender>(std::move(sender));
    }
    return &peer.unknown_sender;
} catch (const std::bad_alloc&) {
    return nullptr;
}

void end_tenancy(Peer& peer) noexcept {
    CompletionQueue* queue = peer.table.reporter.receive_queue;
    if (peer.address != FI_ADDR_NOTAVAIL && peer.ever_connected && queue && queue->has_entries())
        queue->end_tenancy(peer.tenancy, describe_unknown_sender(peer));
    peer.tenancy = Tenancy(++peer.table.scheduler.tenancies);
}

void set_address(Peer& peer, fi_addr_t address) noexcept {
    if (address != peer.address) end_tenancy(peer);
    peer.address = address;
    peer.source_id = address == FI_ADDR_NOTAVAIL ? address : peer.table.addresses->source_id(address);
}

void look_up_address(Peer& peer) {
    const AddressTable* addresses = peer.table.addresses;
    if (!addresses) return;
    fi_addr_t lowest = addresses->find(peer.name);
    for (const Address& alias : peer.aliases) lowest = std::min(lowest, addresses->find(alias));
    set_address(peer, lowest);
}

void destroy_if_unused(Peer& peer) noexcept {
    if (peer.state() == PeerState::idle && peer.address == FI_ADDR_NOTAVAIL && peer.unexpected == 0 &&
        peer.session.at_rest() && !peer.session.tally.owes_notice() && !peer.table.is_msg) {
        destroy(peer);
    }
}

void destroy(Peer& peer) noexcept {
    assert(peer.session.unfinished == 0 && peer.unexpected == 0);
    forget_name(peer, peer.name);
    for (const Address& alias : peer.aliases) forget_name(peer, alias);
    delete &peer;
}

} // namespace ibx
