#pragma once

#include "session/peer_table.h"

// This side's attempts to connect: on demand and with retries for FI_EP_RDM, and on request for FI_EP_MSG.
// They go on until FI_IBX_CONNECT_TIMEOUT, and for longer while the peer shows that it is only stopped.
namespace ibx {

// Starts connecting to an idle peer. For FI_EP_MSG, the outcome goes to the endpoint's event queue.
void dial(Peer& peer) noexcept;
// For the first request to a peer that is not connected. It gets the whole timeout.
void dial_for_request(Peer& peer) noexcept;
// FI_EP_MSG: makes its one peer, and keeps the data for its connect or accept.
Peer& add_only_peer(PeerTable& table, const Address& name, Bytes connection_data);

// The timer of a peer that is dialling, backing off or accepting.
void continue_connecting(Peer& peer, TimePoint now) noexcept;
// The link's events for a peer that is dialling. The first throws Failure unless the answer proves itself.
Hello read_welcome(const Peer& peer);
void on_attempt_down(Peer& peer, const Fault& fault);
// Says whether the connection was one of the peer's probes, whose first event is all that is wanted of them.
bool end_probe(Peer& peer, const Connection& connection);

// Answering a caller shares these with dialling.
Hello own_hello(PeerTable& table, Hello::Kind kind);
void await_handshake(Peer& peer, ConnectionHandle connection, PeerEvent event, uint64_t request);
void attempt_failed(Peer& peer, int error, std::string_view cause) noexcept;

} // namespace ibx
