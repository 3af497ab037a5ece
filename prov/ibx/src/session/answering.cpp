#include "session/answering.h"

#include "session/dialling.h"
#include "session/disconnect.h"
#include "session/loss.h"
#include "session/peer_table.h"

namespace ibx {
namespace {

constexpr size_t kRequestsPerVisit = 64;

// One connection per pair. Of two crossing requests, that of the higher incarnation wins.
Hello::Kind judge(const Endpoint& endpoint, const Peer* peer, const Caller& caller) {
    using enum Hello::Kind;
    const Hello& hello = caller.hello;
    if (hello.incarnation == endpoint.incarnation) return duplicate; // itself, under another address
    if (!peer || peer->state == PeerState::idle || peer->state == PeerState::backing_off) return welcome;
    if (peer->state == PeerState::dialling)
        return hello.incarnation > endpoint.incarnation ? welcome : crossing;
    if (hello.incarnation != peer->incarnation) return welcome;
    // A request that is newer than the connection means that the peer has lost it, unless it takes this
    // endpoint, under another address, for a stranger.
    const bool newer = static_cast<int32_t>(hello.serial - peer->serial) > 0;
    const bool same_address = caller.request->local_address().same_host(peer->connection->local_address());
    return newer && same_address ? welcome : duplicate;
}

void end_old_connection(Peer& peer, const Hello& hello) {
    if (hello.incarnation != peer.incarnation) {
        lose(peer, FI_ECONNRESET, "it has restarted");
        peer.tally.was_reset = false; // its end went unnoticed, so the path may have failed before it did
    } else if (peer.state == PeerState::leaving || peer.session.agreed_to_part) {
        part(peer);
    } else {
        fail_operations(peer, FI_ECONNRESET, "the peer lost the connection and made a new one");
    }
}

void answer(Endpoint& endpoint, Caller caller) {
    Peer* known = find_peer(endpoint, caller.hello.name);
    if (const Hello::Kind verdict = judge(endpoint, known, caller); verdict != Hello::Kind::welcome) {
        return caller.request->reject(own_hello(endpoint, verdict).encode(caller.credentials));
    }
    Peer& peer = known ? *known : add_peer(endpoint, caller.hello.name);
    if (peer.is_up()) end_old_connection(peer, caller.hello);
    accept_caller(peer, std::move(caller));
}

} // namespace

void answer_requests(Endpoint& endpoint) noexcept {
    for (size_t i = 0; i < kRequestsPerVisit; ++i) {
        std::unique_ptr<Request> request = endpoint.listeners->next();
        if (!request) return;
        const Address from = request->remote_address();
        try {
            if (std::optional<Caller> caller = endpoint.gate.screen(std::move(request)))
                answer(endpoint, std::move(*caller));
        } catch (const std::exception& caught) {
            endpoint.gate.log.error("cannot accept a connection from ", from, ": ", caught.what());
        }
    }
}

} // namespace ibx
