#include "worker/admission.h"

#include "support/failure.h"
#include "worker/worker.h"

namespace ibx {

Peer* admit_after_poll(Peer& addressed, bool is_message) {
    constexpr ptrdiff_t kAllowance = 256 << 10;
    Endpoint& endpoint = Endpoint::of(addressed);
    const fi_addr_t address = endpoint.peers.address_of(addressed);
    addressed.session.allowance = kAllowance;
    endpoint.worker.poll();

    Peer& peer = endpoint.peers.route(address);
    if (endpoint.peers.is_msg && peer.state() != PeerState::connected) {
        fail(FI_ENOTCONN, "the endpoint is not connected; send between FI_CONNECTED and FI_SHUTDOWN");
    }
    if (!endpoint.reporter.has_room()) throw std::bad_alloc();
    if (has_room(peer, is_message)) return &peer;
    ++endpoint.peers.counts.refused_ops;
    peer.refused = is_message ? Peer::Refused::message : Peer::Refused::rma;
    return nullptr;
}

} // namespace ibx
