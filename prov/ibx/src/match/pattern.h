#pragma once

#include <cstddef>
#include <cstdint>

namespace ibx {

struct Peer;

// Each queue of the matcher has an index for this many patterns. The last takes all that find no place,
// by the bits that they have in common.
constexpr size_t kMostPatterns = 8;

// Which parts of a message a receive looks at. MPI ignores a few tag bits in every receive, so a hash of
// exact tags would not help it. Queues are hashed by what their receives do not ignore.
struct Pattern {
    Pattern() = default;
    Pattern(uint64_t ignore, const Peer* source)
        : tag_bits(~ignore), source_bits(source ? ~uint64_t{0} : 0) {}

    bool operator==(const Pattern&) const = default;

    Pattern in_common_with(Pattern other) const {
        other.tag_bits &= tag_bits;
        other.source_bits &= source_bits;
        return other;
    }

    uint64_t key(uint64_t tag, const Peer* source) const {
        // Scattered, or consecutive tags of one peer would meet those of the peer that lies next in memory.
        return (tag & tag_bits) + (reinterpret_cast<uintptr_t>(source) & source_bits) * 0xd6e8feb86659fd93;
    }

    uint64_t tag_bits = 0;
    uint64_t source_bits = 0;
};

} // namespace ibx
