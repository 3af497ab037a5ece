#include "worker/goodbyes.h"

#include "session/dormancy.h"
#include "session/loss.h"
#include "session/outbox.h"

namespace ibx {
namespace {

constexpr Duration kReviewInterval = std::chrono::milliseconds(50);

} // namespace

// Says how many peers that are up remain.
size_t DormantGoodbyes::free_those_told(PeerTable& table) noexcept {
    size_t remaining = 0;
    for (Peer& peer : table.all) {
        if (!is_settled(peer) || (peer.is_up() && !peer.session.connection->drained())) {
            remaining += peer.is_up();
            continue;
        }
        hang_up(peer);
        reroute(peer, peer, nullptr);
        destroy(peer);
        ++freed_lately_;
    }
    return remaining;
}

bool DormantGoodbyes::advance(PeerTable& table) noexcept {
    if (done_ || table.dormant.size() == 0) return false;
    size_t awake = free_those_told(table);

    // Peers that are dead or slow fill the window. It widens then, so that they cannot hold up the rest.
    if (next_review_ == kNever || now() >= next_review_) {
        if (next_review_ != kNever && freed_lately_ < window_) window_ *= 2;
        freed_lately_ = 0;
        next_review_ = now() + kReviewInterval;
    }

    while (awake < window_ && !done_) {
        DormantPeer* next = table.dormant.next(cursor_);
        done_ = !next;
        if (!next || !next->link) continue;
        try {
            table.wake(*next);
            ++awake;
        } catch (const std::bad_alloc&) {
            // That peer sees its connection end with no goodbye.
        }
    }
    flush_peers(table.scheduler);
    return true;
}

} // namespace ibx
