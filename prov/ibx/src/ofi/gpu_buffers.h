#pragma once

#include "ofi/endpoint.h"

// The buffers of data transfer calls in a domain that has FI_HMEM.
namespace ibx::ofi {

// Gives `post` the buffer with its parts on a GPU marked. The source of an inject must be free on return, so
// `post` gets a copy of that on the host. It is no longer than kInjectSize.
[[gnu::noinline]] ssize_t with_located(Ep& ep, Buffer buffer, uint64_t flags, auto post) {
    ep.core->peers.regions.locate(buffer);
    if (!buffer.on_gpu() || !(flags & FI_INJECT)) return post(buffer);
    std::byte copy[kInjectSize];
    ep.core->peers.gpu.load(buffer, copy);
    return post(Buffer(copy, buffer.size(), nullptr));
}

} // namespace ibx::ofi
