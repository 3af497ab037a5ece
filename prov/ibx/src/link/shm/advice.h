#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <type_traits>

// What the two ends of a lane tell each other about the fastest way to copy. The writer times some of its
// copies, and the reader, which times its own, advises. Neither is trusted with more than a hint.
namespace ibx::shm {

// Ordinary stores are faster if the reader shares a cache with the writer. Otherwise non-temporal ones often
// are, as the reader then loads from memory and not from a far cache.
enum class Stores : uint8_t { ordinary, non_temporal };

constexpr Stores other(Stores stores) {
    return stores == Stores::ordinary ? Stores::non_temporal : Stores::ordinary;
}

// Picoseconds for each byte. 0 means that nothing was measured.
using Pace = uint16_t;

// It lies in the slot of a frame whose bytes are in the bulk area.
struct Trial {
    Pace fill = 0;
    Stores stores = Stores::ordinary;
    uint8_t reserved = 0; // not padding, which would show the peer a byte of this process
};

static_assert(std::has_unique_object_representations_v<Trial>);

// Costs depend on the caches that a message fits, so they are kept by its length: below 8 KiB, below 32 KiB,
// and so on.
constexpr size_t kLengthClasses = 7;
constexpr size_t length_class(size_t length) {
    return std::min<size_t>((std::bit_width(length >> 13) + 1) / 2, kLengthClasses - 1);
}

// A set of those classes.
class LengthSet {
public:
    bool holds(size_t length) const { return bits_ >> length_class(length) & 1; }
    void set(size_t length, bool is_held) {
        bits_ = (bits_ & ~(1U << length_class(length))) | unsigned{is_held} << length_class(length);
    }
    unsigned bits() const { return bits_; }
    bool operator==(const LengthSet&) const = default;

private:
    uint8_t bits_ = 0;
};

struct alignas(8) Advice {
    Stores stores_for(size_t frame_size) const { return stores[length_class(frame_size) > 0]; }
    bool operator==(const Advice&) const = default;

    Stores stores[2]{};    // for frames of the first class, and for longer ones
    LengthSet zero_copy;   // where that is faster than frames
    LengthSet settled;     // where one way is much faster, so that the other is seldom worth a trial
    uint32_t can_read = 0; // not 0 if the kernel lets the reader copy from the writer's process
};

} // namespace ibx::shm
