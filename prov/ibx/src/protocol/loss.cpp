#include "protocol/loss.h"

#include "protocol/receive.h"
#include "protocol/unexpected.h"
#include "support/log.h"

namespace ibx {
namespace {

// FI_EP_MSG hears of it on its event queue: as a shutdown, or as the failure of its connect or accept.
void announce_end(Peer& peer, bool was_connected, int error, std::string_view reason, Bytes reject_data) {
    Endpoint& endpoint = peer.endpoint;
    if (endpoint.closing) return;
    try {
        EventQueue::Event event{.type = FI_SHUTDOWN, .subject = endpoint.handle};
        if (!was_connected) {
            event.error = error;
            event.reason = reason;
            event.data.assign(reject_data.begin(), reject_data.end());
        }
        endpoint.events->push(std::move(event));
    } catch (const std::bad_alloc&) {
        log::error("out of memory: the end of the connection to ", peer.name, " is not on the event queue");
    }
}

void close_connection(Peer& peer) {
    if (!peer.connection) return;
    peer.endpoint.counts.frames[size_t(peer.connection->traits.kind)] += peer.session.frames;
    peer.connection.reset();
}

} // namespace

void hang_up(Peer& peer) noexcept {
    Endpoint& endpoint = peer.endpoint;
    close_connection(peer);
    peer.express_limit = 0;
    peer.state = endpoint.connected_type ? PeerState::ended : PeerState::idle;
    endpoint.engine.set_timer(peer, kNever);
    drop_incomplete(peer);
    peer.session = {};
    if (peer.refused != Peer::Refused::nothing) endpoint.engine.flush_soon(peer);
}

size_t fail_operations(Peer& peer, int error, std::string_view reason) noexcept {
    close_connection(peer); // first, so that the link lets go of their memory
    size_t count = 0;
    for (auto* list :
         {&peer.unconfirmed, &peer.unacknowledged, &peer.waiting, &peer.replies, &peer.requests}) {
        while (!list->empty()) {
            count += list->front().role <= Role::receive;
            finish(list->front(), error, reason);
        }
    }
    peer.queued = 0;
    hang_up(peer);
    return count;
}

void lose(Peer& peer, int error, std::string_view cause, Bytes reject_data) noexcept {
    Endpoint& endpoint = peer.endpoint;
    const bool was_connected = peer.is_up();
    peer.left = peer.session.peer_is_closing;
    const bool vanished = was_connected && !peer.left && (error == FI_ECONNRESET || error == FI_ETIMEDOUT);

    // `cause` may lie in the connection, which is about to close.
    std::string text;
    try {
        text =
            concat(was_connected ? "lost " : "cannot reach ", peer.name, ": ", cause,
                   vanished ? "; see the output of that process, and run ibx_info --check on its host" : "");
    } catch (const std::bad_alloc&) {
        // The error code still tells.
    }

    size_t failed = fail_operations(peer, error, text);
    if (endpoint.connected_type) {
        endpoint.ended = true;
        fail_receives(endpoint, nullptr, FI_ECANCELED, text);
        announce_end(peer, was_connected, error, text, reject_data);
    } else if (!peer.left) {
        failed += fail_receives(endpoint, &peer, error, text);
    }
    endpoint.counts.peers_lost += !peer.left;

    const bool matters = error == EPROTO || (failed > 0 && !endpoint.closing);
    log::print(matters                         ? log::Level::error
               : peer.left || endpoint.closing ? log::Level::info
                                               : log::Level::warning,
               text);
}

} // namespace ibx
