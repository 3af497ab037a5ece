#pragma once

#include "worker/worker.h"

// Making connections: on demand and with retries for FI_EP_RDM, explicitly for FI_EP_MSG.
namespace ibx {

// Starts connecting to an idle peer, and keeps trying until FI_IBX_CONNECT_TIMEOUT.
void dial(Peer& peer) noexcept;
// The same after a pause, for a peer whose connection has just ended.
void dial_soon(Peer& peer) noexcept;
// For the first request to a peer that is not connected. It gets the whole timeout.
void dial_for_request(Peer& peer) noexcept;

// FI_EP_MSG. The outcome goes to the endpoint's event queue.
void connect_endpoint(Endpoint& endpoint, const Address& remote, Bytes data);
void accept_request(Endpoint& endpoint, Caller caller, Bytes data);

// For answer_requests(): this side's hello, and taking a caller in place of any attempt of this side's.
Hello own_hello(Endpoint& endpoint, Hello::Kind kind);
void accept_caller(Peer& peer, Caller caller);

// Both take the connection, which may be the peer's probe.
void on_up(Peer& peer, const Connection& connection);
void on_down(Peer& peer, const Connection& connection);

// The caller's first frame gives its own token, for calling back. By then the peer has proved itself.
bool send_introduction(Peer& peer) noexcept;
void on_introduction(Peer& peer, FrameReader frame);

void on_timer(Peer& peer, TimePoint now) noexcept;

// Now and then: frees peers that are no longer needed, and dials those that a receive is waiting for,
// since only a connection can tell that they have died.
void look_after_peers(Endpoint& endpoint) noexcept;

} // namespace ibx
