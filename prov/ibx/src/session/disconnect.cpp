#include "session/disconnect.h"

#include "session/dialling.h"
#include "session/loss.h"
#include "wire/frame.h"

namespace ibx {
namespace {

using namespace std::chrono_literals;
using wire::Parting;

constexpr Duration kDrainInterval = 1ms;

} // namespace

void consider_parting(Peer& peer) noexcept {
    Session& session = peer.session;
    if (!(session.peer_asks_to_part || peer.removed) || session.parting_to_tell) return;
    if (peer.endpoint.closing || !peer.at_rest()) return;
    if (session.peer_asks_to_part && !std::exchange(session.agreed_to_part, true)) {
        session.parting_to_tell = Parting::agree;
    } else if (peer.removed && !std::exchange(session.asked_to_part, true)) {
        session.parting_to_tell = Parting::ask;
        session.messages_before_asking = session.messages_sent;
    }
}

void on_parting(Peer& peer, const wire::Header& header) {
    Session& session = peer.session;
    Engine& engine = peer.endpoint.engine;
    switch (Parting(header.detail)) {
        case Parting::ask:
            session.peer_asks_to_part = true;
            break;
        case Parting::agree:
            if (!std::exchange(session.asked_to_part, false)) violation("a peer agrees to part unasked");
            // The agreement shows that the peer has all that came before the question, but nothing later.
            if (peer.removed && peer.at_rest() && session.messages_sent == session.messages_before_asking) {
                session.asked_to_part = true;
                peer.state = PeerState::leaving;
                engine.set_timer(peer, now());
            } else if (!peer.endpoint.closing) {
                if (session.parting_to_tell == Parting::agree) session.agreed_to_part = false; // not said yet
                session.parting_to_tell = Parting::stay;
            }
            break;
        case Parting::stay:
            session.peer_asks_to_part = session.agreed_to_part = false;
            break;
        case Parting::closing:
            session.peer_is_closing = true;
            break;
        default:
            violation("a word of parting is unknown");
    }
    engine.flush_soon(peer);
}

void continue_leaving(Peer& peer, TimePoint now) noexcept {
    if (peer.connection->drained()) return part(peer);
    peer.endpoint.engine.set_timer(peer, now + kDrainInterval);
}

void part(Peer& peer) noexcept {
    if (peer.unfinished > peer.queued || !peer.waiting.empty() || !peer.replies.empty()) {
        return lose(peer, FI_ECONNRESET, "it closed the connection while operations were open");
    }
    peer.left = peer.session.peer_is_closing;
    confirm_tally(peer);
    hang_up(peer);
    if (!peer.requests.empty()) return dial(peer);
    // The removal is done. A peer that dials again to watch this side would otherwise be sent away for ever.
    peer.removed = false;
}

} // namespace ibx
