#include "worker/closing.h"

#include <algorithm>

#include "protocol/cancel.h"
#include "session/finish.h"
#include "session/loss.h"
#include "support/log.h"
#include "support/threads/cancellation.h"
#include "worker/open_workers.h"

namespace ibx {
namespace {

using namespace std::chrono_literals;

// Not everything that is waited for here rings a bell, so it sleeps in short spells.
constexpr Duration kNap = 1ms;
constexpr Duration kWaitBeforeLingering = 500ms;
constexpr Duration kLastWords = 50ms; // for the goodbye, once the time is up
// A thread that exits from a signal handler may hold the lock itself.
constexpr std::chrono::milliseconds kLockPatienceAtExit = 1s;

// It uses none of the application's memory. An atomic that fetches does, whatever its flags.
bool is_inject(const Operation& operation) {
    return operation.is_local_request() && (operation.flags & (FI_INJECT | FI_READ)) == FI_INJECT;
}

bool link_holds_frames(Peer& peer) { return peer.is_up() && !peer.connection->drained(); }

// Whether there is anything undelivered that the application takes for sent.
bool owes_delivery(Peer& peer) {
    for (const Operation& request : peer.requests) {
        if (is_inject(request)) return true;
    }
    return link_holds_frames(peer);
}

bool has_undelivered(Peer& peer) {
    if (!peer.requests.empty() || !peer.replies.empty()) return true;
    return (peer.is_up() && peer.session.ack_sent != peer.session.ack_to_send) || link_holds_frames(peer);
}

// A large send moves only if its peer wants it, so these are waited for only while something moves.
bool has_unanswered(const Peer& peer) {
    const bool comparing =
        peer.tally.unconfirmed > 0 && !peer.tally.presumed_dead && peer.state != PeerState::idle;
    return peer.unfinished > 0 || !peer.waiting.empty() || comparing;
}

void log_what_is_given_up(Peer& peer, const char* occasion) {
    try_to_confirm_tally(peer);
    size_t unmatched = 0;
    for (const Operation& operation : peer.waiting) unmatched += operation.role == Role::send;
    const size_t unconfirmed = peer.session.messages_sent - peer.session.messages_confirmed +
                               (peer.tally.presumed_dead ? 0 : peer.tally.unconfirmed);
    if (peer.queued > 0) {
        log::error(occasion, " with ", peer.queued, " operations that ", peer.name,
                   " has not taken; raise FI_IBX_CLOSE_TIMEOUT to wait longer");
    } else if (unconfirmed > 0) {
        log::error(occasion, " with up to ", unconfirmed, " messages that may not have reached ", peer.name,
                   "; raise FI_IBX_CLOSE_TIMEOUT to wait longer");
    } else if (unmatched > 0) {
        log::error(occasion, " with ", unmatched, " large sends that ", peer.name,
                   " has not received; wait for their completions first");
    }
}

// Drops the requests that have not begun. The peer hears how many were messages, if the link has room.
void give_up_queued(Peer& peer) {
    for (Operation& request : peer.requests) {
        if (request.step != Step::begin) continue;
        peer.tally.unsent += request.role == Role::send && !peer.endpoint.connected_type;
        peer.tally.last_loss = now();
        cancel_queued(request);
    }
}

// Whether a link may be moving the application's memory, which only the end of the connection stops.
bool is_exposed(const Operation& operation) {
    return operation.direct && !operation.is_queued() && !is_inject(operation);
}

// Ends a request that has not begun. A message keeps its place in the order, as an offer of no memory that
// fails the receive which matches it.
void abandon_queued(Operation& request) {
    if (request.role != Role::send) return cancel_queued(request);
    request.peer->endpoint.engine.operations.drop_direct(request);
    request.offered = true;
    request.status = wire::Status::failed;
}

// From here on these take the peer's frames, and touch no memory.
void abandon_started(Peer& peer) {
    for (List<Operation>* list : {&peer.waiting, &peer.replies}) {
        for (Operation& operation : *list) {
            if (operation.role != Role::answer && !is_inject(operation))
                operation.status = wire::Status::failed;
        }
    }
}

bool is_worth_copying(const Operation& request) {
    return !(request.flags & FI_READ) && !request.offered &&
           request.length <= request.peer->session.eager_limit;
}

// Copies short payloads and abandons the rest. False, with no harm done, if that is not possible.
bool let_go_of_memory(Peer& peer) try {
    for (const List<Operation>* list : peer.lists()) {
        for (const Operation& operation : *list) {
            if (is_exposed(operation)) return false;
        }
    }
    for (Operation& request : peer.requests) {
        if (request.role != Role::atomic && is_worth_copying(request)) request.keep_own_copy();
    }
    for (Operation& request : peer.requests) {
        if (!is_worth_copying(request) && !is_inject(request)) abandon_queued(request);
    }
    abandon_started(peer);
    return true;
} catch (const std::bad_alloc&) {
    return false;
}

bool start_lingering(const std::shared_ptr<Endpoint>& endpoint, const Drain& course) try {
    std::list<Lingering> entry{{endpoint, course}};
    Peer& peer = endpoint->peers.front();
    if (!let_go_of_memory(peer)) return false;
    report_requests_early(peer);
    endpoint->lingers = true;
    endpoint->engine.linger(std::move(entry));
    return true;
} catch (const std::bad_alloc&) {
    return false;
}

// The buffers of other operations may be gone with main().
void keep_only_injects(Endpoint& endpoint) {
    endpoint.stop_reporting();
    endpoint.lingers = true;
    for (Peer& peer : endpoint.peers) {
        size_t unfinished = 0;
        for (const List<Operation>* list : {&peer.requests, &peer.waiting}) {
            for (const Operation& operation : *list)
                unfinished += operation.role == Role::send && !is_inject(operation);
        }
        if (unfinished > 0)
            log::error("exiting with ", unfinished, " unfinished sends to ", peer.name,
                       "; wait for their completions first");
        while (!peer.requests.empty() && !is_inject(peer.requests.back()))
            cancel_queued(peer.requests.back());
        if (!peer.requests.empty() && peer.requests.front().step == Step::send_tail) {
            // Nothing can follow half a message.
            log_what_is_given_up(peer, "exiting");
            fail_operations(peer, FI_ECANCELED, {});
        }
        for (Operation& request : peer.requests) {
            if (!is_inject(request)) abandon_queued(request);
        }
        abandon_started(peer);
    }
}

bool has_delivered_injects(Engine& engine, bool out_of_time) {
    bool delivered = true;
    for (Endpoint& endpoint : engine.endpoints) {
        if (!endpoint.lingers) keep_only_injects(endpoint);
    }
    engine.progress();
    for (Endpoint& endpoint : engine.endpoints) {
        for (Peer& peer : endpoint.peers) {
            if (peer.requests.empty() && !link_holds_frames(peer)) continue;
            delivered = false;
            if (!out_of_time) continue;
            log_what_is_given_up(peer, "exiting");
            give_up_queued(peer);
            engine.flush_peers();
        }
    }
    return delivered;
}

} // namespace

Drain::Drain(Endpoint& endpoint)
    : endpoint_(endpoint),
      patience_(std::min(endpoint.engine.settings.close_timeout / 10,
                         endpoint.connected_type ? kWaitBeforeLingering : Duration::max())),
      limit_(endpoint.engine.settings.close_timeout) {}

bool Drain::any_peer(auto busy) const {
    bool any = false;
    for (Peer& peer : endpoint_.peers) any |= busy(peer); // all of them, since asking hurries the link
    return any;
}

void Drain::note_traffic() {
    uint64_t frames = 0;
    for (const Peer& peer : endpoint_.peers) frames += peer.session.frames();
    if (std::exchange(frames_seen_, frames) != frames) silence_ = Countdown(patience_);
}

bool Drain::advance() noexcept {
    note_traffic();
    const bool out_of_time = limit_.expired();
    if (!said_goodbye_) {
        const bool patient = !silence_.expired();
        const auto busy = [patient](Peer& peer) {
            return has_undelivered(peer) || (patient && has_unanswered(peer));
        };
        if (any_peer(busy) && !out_of_time) return false;
        for (Peer& peer : endpoint_.peers) {
            log_what_is_given_up(peer, "closing");
            give_up_queued(peer);
            if (!peer.is_up()) continue;
            peer.session.parting_to_tell = wire::Parting::closing;
            endpoint_.engine.flush_soon(peer);
        }
        endpoint_.engine.flush_peers();
        said_goodbye_ = true;
        silence_ = Countdown(out_of_time ? std::min(patience_, kLastWords) : patience_);
    }
    return silence_.expired() || !any_peer([](Peer& peer) {
               return peer.is_up() && (peer.session.parting_to_tell || link_holds_frames(peer));
           });
}

void drain(const std::shared_ptr<Endpoint>& endpoint) noexcept {
    Drain course(*endpoint);
    Countdown until_lingering(kWaitBeforeLingering);
    bool done = false;
    const auto step = [&] {
        if (endpoint->lingers || course.advance()) return done = true;
        if (!endpoint->connected_type || !until_lingering.expired()) return false;
        if (start_lingering(endpoint, course)) return done = true;
        // Only the end of the connection takes the application's memory back. That must lose no inject.
        if (course.peers_are_silent() && !owes_delivery(endpoint->peers.front())) course.give_up();
        return false;
    };
    // By reference, since a copy would allocate.
    while (!done) endpoint->engine.nap(now() + kNap, std::cref(step));
}

void wait_for_lingering(Engine& engine) noexcept {
    bool done = false;
    const auto step = [&] {
        advance_lingering(engine);
        return done = engine.lingering.empty();
    };
    while (!done) engine.nap(now() + kNap, std::cref(step));
}

void advance_lingering(Engine& engine) noexcept {
    engine.lingering.remove_if([](Lingering& each) {
        if (!each.drain.advance()) return false;
        fail_operations(each.endpoint->peers.front(), FI_ECANCELED, {});
        return true;
    });
}

void drain_at_exit() noexcept try {
    const Uncancellable uncancellable;
    OpenEngines& open = per_process<OpenEngines>();
    const std::unique_lock lock(open.mutex, lock_deadline(kLockPatienceAtExit));
    if (!lock || open.entries.empty()) return;
    Countdown limit(open.entries.front().engine.settings.close_timeout);
    for (bool done = false, warned = false; !done;) {
        const bool out_of_time = limit.expired();
        bool delivered = true;
        for (const OpenEngine& entry : open.entries) {
            if (const BiasedLock::AnyThread held(entry.engine.lock, kLockPatienceAtExit); held) {
                delivered &= has_delivered_injects(entry.engine, out_of_time);
            } else if (!std::exchange(warned, true)) {
                log::error(
                    "exiting from inside a libfabric call, so queued injects are given up; close the "
                    "endpoint first, and do not call exit in a signal handler");
            }
        }
        done = delivered || out_of_time;
        if (!done) wait_readable(-1, now() + kNap);
    }
} catch (const std::exception& caught) {
    log::warning("cannot look for undelivered messages at exit: ", caught.what());
}

} // namespace ibx
