#pragma once

#include "worker/endpoint.h"
#include "worker/goodbyes.h"

namespace ibx {

// Delivers what a closing endpoint has accepted, for at most FI_IBX_CLOSE_TIMEOUT, and then says goodbye to
// its peers. It never waits, so the application or the service thread can run it.
class Drain {
public:
    // FI_EP_MSG keeps its application waiting no longer than this.
    static constexpr Duration kWaitBeforeLingering = std::chrono::milliseconds(500);

    explicit Drain(std::shared_ptr<Endpoint> closing);

    // Call it often, with the lock. True once the peers have been told goodbye, or the time is up.
    bool advance() noexcept;
    bool peers_are_silent() const { return silence_.left() <= Duration::zero(); }
    void give_up() { limit_ = Countdown(Duration::zero()); }

    const std::shared_ptr<Endpoint> endpoint;

private:
    void note_traffic();
    bool any_peer(auto busy) const;

    const Duration patience_;
    Countdown limit_;
    Countdown silence_{patience_};
    uint64_t frames_seen_ = 0;
    DormantGoodbyes dormant_;
};

inline bool link_holds_frames(Peer& peer) { return peer.is_up() && !peer.session.connection->drained(); }

// How many of this side's reads and writes may still need a frame: one that tells the target of them, or that
// stands in for a transfer which its adapter refuses. All the counts that are owed are taken as one.
size_t unsettled_rma(const Session& session);

void log_what_is_given_up(Peer& peer, const char* occasion);

// Drops the requests that have not begun. The peer hears how many were messages, if the link has room.
void give_up_queued(Peer& peer);

} // namespace ibx
