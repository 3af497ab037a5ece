#include "protocol/parting.h"

#include "protocol/connections.h"
#include "protocol/frame.h"
#include "protocol/loss.h"
#include "support/log.h"

namespace ibx {
namespace {

using namespace std::chrono_literals;
using wire::Parting;

constexpr Duration kDrainInterval = 1ms;

// Frames that the application may already have been told are on their way.
bool has_undelivered(Peer& peer) {
    if (!peer.requests.empty() || !peer.replies.empty()) return true;
    return peer.is_up() && (peer.session.ack_sent != peer.session.ack_to_send || !peer.connection->drained());
}

class Drain {
public:
    explicit Drain(Endpoint& endpoint)
        : endpoint_(endpoint), timeout_(endpoint.engine.settings.close_timeout) {}

    void run() {
        wait_for([this](Peer& peer) { return has_undelivered(peer) || (has_unanswered(peer) && patient()); });
        {
            const BiasedLock::Visitor held(endpoint_.engine.lock);
            for (Peer& peer : endpoint_.peers) say_goodbye(peer);
            endpoint_.engine.flush_peers();
        }
        last_heard_ = now();
        wait_for([this](Peer& peer) {
            return peer.is_up() && patient() && (peer.session.parting_to_tell || !peer.connection->drained());
        });
    }

private:
    // A large send moves only if its peer wants it, so those are waited for only while something moves.
    static bool has_unanswered(const Peer& peer) { return peer.unfinished > 0 || !peer.waiting.empty(); }
    bool patient() const { return now() < last_heard_ + timeout_ / 10; }

    void say_goodbye(Peer& peer) {
        if (!peer.requests.empty()) {
            log::error("closing with ", peer.queued, " operations that ", peer.name,
                       " has not taken; raise FI_IBX_CLOSE_TIMEOUT to wait longer");
        }
        if (!peer.is_up()) return;
        peer.session.parting_to_tell = Parting::closing;
        endpoint_.engine.flush_soon(peer);
    }

    bool any_peer(auto busy) {
        uint64_t frames = 0;
        for (const Peer& peer : endpoint_.peers) frames += peer.session.frames;
        if (std::exchange(frames_seen_, frames) != frames) last_heard_ = now();
        bool any = false;
        for (Peer& peer : endpoint_.peers) any |= busy(peer); // all of them, since asking hurries the link
        return any;
    }

    // Not everything that is waited for here rings a bell, so it sleeps in short spells.
    void wait_for(auto busy) {
        bool done = false;
        const auto ready = [&] { return done = !any_peer(busy); };
        // By reference, since a copy would allocate, and closing must not fail.
        while (!done && now() < start_ + timeout_)
            endpoint_.engine.nap(now() + kDrainInterval, std::cref(ready));
    }

    Endpoint& endpoint_;
    const Duration timeout_;
    const TimePoint start_ = now();
    TimePoint last_heard_ = start_;
    uint64_t frames_seen_ = 0;
};

} // namespace

void consider_parting(Peer& peer) noexcept {
    Session& session = peer.session;
    if (!(session.peer_asks_to_part || peer.removed) || session.parting_to_tell) return;
    if (peer.endpoint.closing || !peer.at_rest()) return;
    if (session.peer_asks_to_part && !std::exchange(session.agreed_to_part, true)) {
        session.parting_to_tell = Parting::agree;
    } else if (peer.removed && !std::exchange(session.asked_to_part, true)) {
        session.parting_to_tell = Parting::ask;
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
            if (peer.removed && peer.at_rest()) {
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
    hang_up(peer);
    if (!peer.requests.empty()) return dial(peer);
    // The removal is done. A peer that dials again to watch this side would otherwise be sent away for ever.
    peer.removed = false;
}

void drain(Endpoint& endpoint) { Drain(endpoint).run(); }

} // namespace ibx
