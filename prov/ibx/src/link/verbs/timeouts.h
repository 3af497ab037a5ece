#pragma once

#include "link/verbs/adapter.h"

namespace ibx::verbs {

// How FI_IBX_PEER_TIMEOUT is spent: a tenth until a silent connection has a request under way, and the rest
// on waiting for its answer.
struct Timeouts {
    static constexpr uint8_t kRetries = 6; // Soft-RoCE takes 7 to mean for ever

    Timeouts(const Adapter& adapter, Duration peer_timeout);

    Duration sweep; // between two looks at each connection
    // After this many sweeps with no progress, iWARP gives up, and other adapters get their last probe.
    unsigned silent_sweeps;
    uint8_t ack_timeout = 0; // the adapter waits 4.096 µs times two to this power for each of its tries
};

} // namespace ibx::verbs
