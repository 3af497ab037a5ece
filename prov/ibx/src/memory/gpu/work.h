#pragma once

#include <exception>
#include <vector>

#include "memory/gpu/ipc.h"
#include "memory/gpu/pipeline.h"

namespace ibx::gpu {

// What an operation holds while the GPU may read or write its memory.
struct Work {
    // On return the GPU has let go of the memory.
    void stop() noexcept {
        pipeline.reset();
        if (copy) copy->await();
    }

    std::unique_ptr<Copy> copy;
    std::unique_ptr<Pipeline> pipeline; // for the part of the buffer that ends at `part_end`
    size_t part_end = 0;
    std::vector<std::byte> window; // of a source that has no pipeline: its bytes from `window_offset` on
    size_t window_offset = 0;
    std::string failure; // the driver's text
};

} // namespace ibx::gpu
