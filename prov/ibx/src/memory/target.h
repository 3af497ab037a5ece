#pragma once

#include <cstdint>

namespace ibx {

// A range of a memory region, as a peer names it, and what the region's owner makes of that.
struct Target {
    uint64_t address;
    uint64_t length;
    uint64_t key;
};

enum class Verdict : uint16_t { allowed, bad_key, out_of_bounds, no_right };

} // namespace ibx
