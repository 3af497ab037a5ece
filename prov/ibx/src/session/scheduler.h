#pragma once

#include <atomic>

#include "session/peer.h"
#include "support/settings.h"

namespace ibx {

// What sessions leave for their worker to do later: peers to flush at the end of the call or the batch in
// hand, and timers for the service thread.
struct Scheduler {
    // Has the service thread's upkeep run no later than that.
    void wake_upkeep_by(TimePoint due) noexcept {
        if (due >= next_upkeep) return;
        next_upkeep = due;
        upkeep_event.signal();
    }

    // There is work that no armed link will announce, and the application may not call again.
    void wake_standby() noexcept {
        if (standby_parked) standby_event.signal();
    }

    // Each worker of a domain starts at its own number, so two that share a queue never give the same.
    uint32_t new_tenancy() { return last_tenancy += kMostWorkers; }

    List<Peer, FlushTag> to_flush;
    bool copy_is_waiting = false; // on a link that copies when it is polled
    uint32_t age_in_seconds = 0;  // of the worker: coarse, and free to read
    uint32_t last_tenancy = 0;

    Timers<Peer> timers;
    TimePoint next_upkeep{};
    EventFd upkeep_event;
    EventFd standby_event;
    std::atomic<bool> standby_parked = false; // the service thread sleeps on the links
};

} // namespace ibx
