#pragma once

#include "session/peer_table.h"

// This side of the connections that peers make.
namespace ibx {

// FI_EP_RDM: answers whatever the endpoint's listeners have, so that each pair has one connection.
void answer_requests(PeerTable& table) noexcept;

// FI_EP_MSG. The outcome goes to the endpoint's event queue.
void accept_request(PeerTable& table, Caller caller, Bytes data);

// The handshake with a caller has failed, and this side has requests for it, so it dials in turn.
void accepting_failed(Peer& peer, std::string_view cause) noexcept;

// Takes note of who is at the other end of a new connection.
void remember_hello(Peer& peer, const Hello& hello);

} // namespace ibx
