#pragma once

#include "session/peer_table.h"

// Which way a read or a write will take, and what that means for an endpoint that promises more than the
// basic orders. Its requests overlap only where their way keeps the order by itself, also across a break:
//
// - The target applies an atomic, or a write that fits a frame, on arrival. Any frame may follow those.
// - It takes the data of short reads later, but in their order, so only further such reads may follow.
// - Small one-sided operations with one key share a queue pair, and fall back on frames together. Writes may
//   follow writes, and reads may follow either.
namespace ibx {

inline bool has_adapter_key(const Target& target) { return target.key & Regions::kHasAdapterKey; }

// Whether the request's targets hold the adapter's keys themselves, and the peer lets them be used.
bool has_adapter_keys(const Operation& request);

inline bool learns_keys(const Peer& peer) {
    const ConnectionTraits& link = peer.session.connection->traits;
    return link.learns_keys && link.has_descriptors && peer.table.ordering != Ordering::after_sends;
}

// For a request that may go one-sided in a tentative transfer: what its one key stands for.
std::optional<wire::Key> tentative_terms(const Operation& request);

inline bool fits_a_frame(const Operation& write) {
    return sizeof(wire::Write) + write.targets.size() * sizeof(Target) + write.length <=
               write.peer->session.connection->traits.max_frame &&
           !write.buffer.on_gpu();
}

// Whether a request that has not begun must wait for those in flight. If not, it is taken to begin now.
bool order_holds(const Operation& request);

} // namespace ibx
