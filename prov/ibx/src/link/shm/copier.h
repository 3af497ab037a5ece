#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>

#include "support/runtime.h"

namespace ibx::shm {

// Fills long frames: through the cache for a reader that shares one with this core, and through memory
// for one that does not. Threads move and a hypervisor hides where they run, so it keeps measuring how
// long a line takes to come from the reader.
class Copier {
public:
    // The reader changes `beacon` as it goes, and nothing else on this side loads it.
    explicit Copier(const std::atomic<uint32_t>& beacon) : beacon_(&beacon) {}

    void copy(std::byte* to, const std::byte* from, size_t size) noexcept;

    void note_line_latency(Duration latency) noexcept;
    bool reader_is_far() const { return votes_for_far_ > 0; }

private:
    void probe() noexcept;

    const std::atomic<uint32_t>* beacon_;
    uint32_t last_beacon_ = 0;
    uint32_t copies_ = 0;
    int votes_for_far_ = 0;
};

} // namespace ibx::shm
