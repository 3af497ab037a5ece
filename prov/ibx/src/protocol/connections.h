#pragma once

#include "protocol/engine.h"

// Making connections: on demand and with retries for FI_EP_RDM, explicitly for FI_EP_MSG.
namespace ibx {

// Starts connecting to an idle peer, and keeps trying until FI_IBX_CONNECT_TIMEOUT.
void dial(Peer& peer) noexcept;

// FI_EP_MSG. The outcome goes to the endpoint's event queue.
void connect_endpoint(Endpoint& endpoint, const Address& remote, Bytes data);
void accept_request(Endpoint& endpoint, std::unique_ptr<Request> request, Bytes data);

// FI_EP_RDM: answers whatever its listeners have.
void answer_requests(Endpoint& endpoint) noexcept;

void on_up(Peer& peer);
void on_down(Peer& peer);
void on_timer(Peer& peer, TimePoint now) noexcept;

// Now and then: frees peers that are no longer needed, and dials those that a receive is waiting for,
// since only a connection can tell that they have died.
void look_after_peers(Endpoint& endpoint) noexcept;

} // namespace ibx
