#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>

#include "link/shm/advice.h"

// The layout of the memory that two processes share. A ring is an array of slots, each one cache line. A
// frame that is too long for two slots lies in the ring's bulk area. docs/links-shm.md specifies it all, and
// any change needs a new kVersion.
namespace ibx::shm {

constexpr uint16_t kVersion = 3;

constexpr size_t kCacheLine = 64;
constexpr uint32_t kSlots = 123;
constexpr size_t kMaxFrame = size_t{32} << 10;
// The writer fills one of these while the reader drains another. With a cache line more for the header, a
// message of a round size leaves no short frame over.
constexpr size_t kStreamFrame = (size_t{16} << 10) + kCacheLine;

// A bulk area is a power of two between these, and smaller only to fit a limit on file size.
constexpr size_t kBulkBytes = size_t{1} << 20;
constexpr size_t kLeastBulkBytes = 4 * kMaxFrame;

// Rings and bulk areas are placed and freed by the page, and no kernel's pages are larger than this.
constexpr size_t kRegionAlignment = size_t{64} << 10;

struct alignas(8) SlotHeader {
    uint32_t lap;       // counted from 1, so a slot of the last lap reads as empty and nobody clears it
    uint16_t size;      // of the frame
    uint16_t bulk_line; // where a frame too long for the slot starts in the bulk area, or kPaired
};

struct Slot {
    std::atomic<SlotHeader> header;
    std::byte frame[kCacheLine - sizeof header];
};

// A frame may run on in the next slot, unless that begins a lap.
constexpr uint16_t kPaired = UINT16_MAX;
constexpr size_t kMaxPairedFrame = 2 * sizeof Slot::frame;

// In place of a frame's size: the reader is to free the pages of the bulk area.
constexpr uint16_t kFreeBulk = UINT16_MAX;

enum class ReaderState : uint32_t { parked, polling, closed };

// Processors fetch cache lines in pairs. So the words that change with every frame lie two lines away from
// `reader_state`, which every send loads. The comments say who writes each.
struct Ring {
    alignas(2 * kCacheLine) std::atomic<ReaderState> reader_state; // the reader
    std::atomic<Advice> advice;                                    // the reader, and seldom
    alignas(2 * kCacheLine) std::atomic<uint32_t> consumed;        // the reader: slots finished
    alignas(kCacheLine) std::atomic<uint32_t> wants_room;          // the writer
    alignas(kCacheLine) Slot slots[kSlots];
};

static_assert(sizeof(Slot) == kCacheLine && sizeof(Ring) == 8192);
static_assert(std::atomic<SlotHeader>::is_always_lock_free && std::atomic<Advice>::is_always_lock_free);

enum class Side : uint8_t { connector, acceptor };

constexpr Side other(Side side) { return side == Side::connector ? Side::acceptor : Side::connector; }

// A lane is a ring and a bulk area. A segment holds the lane that the connector reads, then the other.
constexpr size_t lane_bytes(size_t bulk_bytes) { return kRegionAlignment + bulk_bytes; }
constexpr size_t segment_bytes(size_t bulk_bytes) { return 2 * lane_bytes(bulk_bytes); }
constexpr size_t kSegmentBytes = segment_bytes(kBulkBytes);

constexpr size_t lane_offset(Side reader, size_t bulk_bytes = kBulkBytes) {
    return reader == Side::connector ? 0 : lane_bytes(bulk_bytes);
}

// Stands in for a connection's rings until the handshake has mapped them, so that no fast path tests for
// null. It is never written.
inline constinit Ring empty_ring{};

struct Lane {
    static Lane in(std::byte* segment, Side reader, uint32_t bulk_bytes) {
        std::byte* const start = segment + lane_offset(reader, bulk_bytes);
        return {reinterpret_cast<Ring*>(start), start + kRegionAlignment, bulk_bytes};
    }

    Ring* ring = &empty_ring;
    std::byte* bulk = nullptr;
    uint32_t bulk_bytes = 0;
};

} // namespace ibx::shm
