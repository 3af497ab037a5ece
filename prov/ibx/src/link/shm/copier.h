#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>

#include "support/runtime.h"

// Copies payload into long frames, with ordinary or non-temporal stores.
namespace ibx::shm {

// Ordinary stores are faster if the reader shares a cache with this core, and non-temporal ones if it does
// not. Threads move and a hypervisor hides where they run, so this keeps timing a load of a cache line that
// the reader has written.
class Copier {
public:
    // The reader keeps writing `latency_probe`, and nothing else on this side loads it.
    explicit Copier(const std::atomic<uint32_t>& latency_probe) : latency_probe_(&latency_probe) {}

    void copy(std::byte* to, const std::byte* from, size_t size) noexcept;

    void note_line_latency(Duration latency) noexcept;
    bool reader_is_far() const { return votes_for_far_ > 0; }

private:
    void probe() noexcept;

    const std::atomic<uint32_t>* latency_probe_;
    uint32_t last_probe_value_ = 0;
    uint32_t copies_ = 0;
    int votes_for_far_ = 0;
};

} // namespace ibx::shm
