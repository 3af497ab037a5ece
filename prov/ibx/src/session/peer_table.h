#pragma once

#include "worker/worker.h"

// An endpoint's peers, by name and by fi_addr_t. A peer is made when it is first needed, so an address
// that is never used costs only its place in the address table.
namespace ibx {

Peer& add_peer(Endpoint& endpoint, const Address& name);
Peer* find_peer(const Endpoint& endpoint, const Address& name);

// The peer at an address of the address vector. Throws Failure if there is none.
Peer& route(Endpoint& endpoint, fi_addr_t address);

// The token to present when the peer is dialled.
void set_token(Peer& peer, Token token) noexcept;

// The address vector has changed.
void on_address_inserted(Endpoint& endpoint, const Address& name, fi_addr_t address) noexcept;
void on_address_removed(Endpoint& endpoint, const Address& name, fi_addr_t address) noexcept;

// The endpoint that was dialled as `peer` calls itself `name`, as one listening on the wildcard address
// does. If a second record goes by that name, its work moves to `peer`.
void learn_own_name(Peer& peer, const Address& name);

// Hands the unconnected `from`'s queued requests, receives and addresses to `to`.
void merge(Peer& from, Peer& to);

// Frees a peer that nothing refers to any more.
void destroy_if_unused(Peer& peer) noexcept;
void destroy(Peer& peer) noexcept;

} // namespace ibx
