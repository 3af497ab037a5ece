// Counts what any library asks of libibverbs, without taking the library's word for it.
#pragma once

#include <atomic>
#include <cstdint>

namespace ibx::bench {

struct VerbsTally {
    std::atomic<uint64_t> doorbells;
    std::atomic<uint64_t> work_requests;
    std::atomic<uint64_t> frames;
    std::atomic<uint64_t> cq_entries;

    void clear() { doorbells = work_requests = frames = cq_entries = 0; }
};

// Taps every adapter opened from now on.
VerbsTally& tap_verbs();

} // namespace ibx::bench
