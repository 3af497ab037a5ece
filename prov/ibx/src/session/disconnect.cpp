#include "session/disconnect.h"

#include "session/loss.h"
#include "session/setup/dialling.h"
#include "session/tally.h"

namespace ibx {
namespace {

using wire::Disconnect;

constexpr Duration kDrainInterval = std::chrono::milliseconds(1);

void choose_what_to_tell(Peer& peer) {
    Flow& flow = peer.session.flow;
    if (!(flow.peer_asks_to_disconnect || peer.removed) || flow.disconnect_to_tell) return;
    if (peer.table.closing || !peer.session.at_rest()) return;
    if (flow.peer_asks_to_disconnect && !std::exchange(flow.agreed_to_disconnect, true)) {
        flow.disconnect_to_tell = Disconnect::agree;
    } else if (peer.removed && !std::exchange(flow.asked_to_disconnect, true)) {
        flow.disconnect_to_tell = Disconnect::ask;
        flow.messages_before_asking = flow.messages_sent;
    }
}

void start_leaving(Peer& peer) {
    confirm_tally(peer);
    peer.transition(PeerEvent::agree_to_disconnect);
    set_timer(peer, now());
}

void on_agreement(Peer& peer) {
    Flow& flow = peer.session.flow;
    if (!flow.asked_to_disconnect) violation("a peer agrees to part unasked");
    // The agreement shows that the peer has all that came before the question, but nothing later.
    if (peer.removed && peer.session.at_rest() && flow.messages_sent == flow.messages_before_asking) {
        // The link's own notice of a close can be lost, and the peer would then report a failure.
        if (!peer.table.says_goodbye) flow.disconnect_to_tell = Disconnect::leave;
        return start_leaving(peer);
    }
    flow.asked_to_disconnect = false;
    if (peer.table.closing) return;
    if (flow.disconnect_to_tell == Disconnect::agree) flow.agreed_to_disconnect = false; // not said yet
    flow.disconnect_to_tell = Disconnect::stay;
}

} // namespace

bool send_disconnect(Peer& peer) noexcept {
    choose_what_to_tell(peer);
    std::optional<Disconnect>& word = peer.session.flow.disconnect_to_tell;
    if (word && peer.session.send(wire::Header{wire::Type::disconnect, 0, uint16_t(*word)})) word.reset();
    return !word;
}

void on_disconnect(Peer& peer, const wire::Header& header) {
    Flow& flow = peer.session.flow;
    switch (Disconnect(header.detail)) {
        case Disconnect::ask:
            flow.peer_asks_to_disconnect = true;
            break;
        case Disconnect::agree:
            on_agreement(peer);
            break;
        case Disconnect::stay:
            flow.peer_asks_to_disconnect = flow.agreed_to_disconnect = false;
            break;
        case Disconnect::closing:
            flow.peer_is_closing = peer.session.connection->expects_end = true;
            break;
        case Disconnect::leave:
            if (!flow.agreed_to_disconnect || peer.table.is_msg) violation("a peer leaves with no agreement");
            peer.session.connection->expects_end = true;
            start_leaving(peer);
            break;
        default:
            violation("a word of parting is unknown");
    }
    flush_soon(peer);
}

void continue_leaving(Peer& peer, TimePoint now) noexcept {
    Session& session = peer.session;
    if (!session.flow.disconnect_to_tell && session.connection->drained()) return disconnect(peer);
    set_timer(peer, now + kDrainInterval);
}

void disconnect(Peer& peer) noexcept {
    const Session& session = peer.session;
    if (session.unfinished > session.queued || !session.waiting.empty() || !session.replies.empty())
        return lose(peer, FI_ECONNRESET, "it closed the connection while operations were open");
    peer.left = session.flow.peer_is_closing;
    confirm_tally(peer);
    hang_up(peer);
    if (!session.requests.empty()) return dial(peer);
    // The removal is done. A peer that dials again to watch this side would otherwise be sent away for ever.
    peer.removed = false;
}

} // namespace ibx
