#pragma once

#include "protocol/rma.h"

// Atomics run in the target's software, one frame each, in the order in which they were posted. An
// adapter's own atomics cover too few types, and are not atomic against the CPU's.
namespace ibx {

struct AtomicRequest {
    RemoteAccess access; // has FI_READ if it fetches
    uint32_t datatype;
    uint32_t operation;
    size_t length;   // of the targets together
    Buffer operands; // each of these is that long, or empty where the operation has no use for it
    Buffer comparands;
    Buffer results;
};

// The caller has been admitted.
void post_atomic(Peer& peer, const AtomicRequest& request);

void on_atomic(Peer& peer, const wire::Header& header, FrameReader frame);

} // namespace ibx
