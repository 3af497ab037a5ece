#pragma once

#include <memory>
#include <span>

#include "memory/gpu/gpu.h"

namespace ibx::gpu {

// Streams one run of GPU memory to or from frames, through two pinned buffers. The GPU fills or drains one
// while the CPU works on the other, so a call waits for one buffer's copy at most. Its calls throw Failure.
// Destroying it waits for the copy in flight, and drops what has not been started.
class Pipeline {
public:
    // Null if all of the context's pinned buffers are in use.
    static std::unique_ptr<Pipeline> open(const Allocation& allocation);
    virtual ~Pipeline() = default;

    // The first bytes of the rest of the run. They stay valid until the next call.
    virtual std::span<const std::byte> load(std::span<const std::byte> rest) = 0;
    // Takes the next bytes of the run. Once they are the last, the GPU can see all of it.
    virtual void store(std::span<std::byte> rest, std::span<const std::byte> bytes) = 0;
};

} // namespace ibx::gpu
