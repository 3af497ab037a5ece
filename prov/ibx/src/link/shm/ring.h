#pragma once

#include <algorithm>
#include <array>
#include <cassert>
#include <cstring>
#include <optional>
#include <utility>

#include "link/link.h"
#include "link/shm/layout.h"

// The reading and the writing end of a lane. Each keeps its own position in private memory, and checks
// whatever it reads from the other, so a peer cannot make it leave the lane.
namespace ibx::shm {

// Starts to fetch a cache line for writing, so that several transfers between cores overlap.
inline void prefetch_for_writing(const std::byte& place) {
#ifdef __x86_64__
    asm volatile("prefetchw %0" : : "m"(place)); // the builtin gives a plain prefetch without -mprfchw
#else
    __builtin_prefetch(&place, 1);
#endif
}

constexpr uint32_t in_whole_lines(uint32_t size) { return (size + kCacheLine - 1) & ~(kCacheLine - 1); }

struct RingCursor {
    uint32_t index = 0;
    uint32_t lap = 1;
    uint32_t slots = 0;

    void advance() {
        assert(index < kSlots);
        ++slots;
        if (++index < kSlots) return;
        index = 0;
        ++lap;
    }
};

// The frame of a pair of slots, in one piece.
struct alignas(8) JoinedFrame {
    std::byte* bytes() { return reinterpret_cast<std::byte*>(this); }

    std::byte first[sizeof Slot::frame];
    std::byte second[sizeof Slot::frame];
};

class RingReader {
public:
    void attach(const Lane& lane) { lane_ = lane; }

    // Takes the next frame of a ring that is not empty(), or gives false for a malformed one. The frame
    // stays in place until release(), unless it lay in two slots and has been joined in `spare`.
    [[gnu::always_inline]] bool take(const std::byte*& frame, uint32_t& size, JoinedFrame& spare) {
        const Slot& slot = lane_.ring->slots[at_.index];
        const SlotHeader header = slot.header.load(std::memory_order_acquire);
        if (header.lap != at_.lap) [[unlikely]]
            return false;
        size = header.size;
        frame = slot.frame;
        if (size > sizeof slot.frame) {
            if (header.bulk_line == kPaired) {
                frame = join_pair(size, spare);
            } else {
                frame = find_in_bulk(slot, header);
            }
            if (!frame) [[unlikely]]
                return false;
        }
        at_.advance();
        return true;
    }

    // After take() has refused a slot: whether it asked for the bulk pages to be freed, which is then done.
    bool free_bulk_if_asked();

    bool empty() const {
        return lane_.ring->slots[at_.index].header.load(std::memory_order_acquire).lap == at_.lap - 1;
    }

    bool holds_frames() const { return released_ != at_.slots; }

    void release() {
        released_ = at_.slots;
        lane_.ring->consumed.store(released_, std::memory_order_release);
    }

    // A read-modify-write, so that either this sees the flag or the writer sees the release.
    bool writer_wants_room() { return lane_.ring->wants_room.fetch_or(0) != 0; }

    // If the writer has timed its copy of this payload, which ends a frame, gives that once.
    Trial take_trial(const std::byte* payload, size_t size) {
        for (TakenTrial& taken : trials_) {
            if (taken.end_of_frame == payload + size) return std::exchange(taken, {}).trial;
        }
        return {};
    }

    // The writer loads this cache line for every frame, so it is stored to only for a change.
    void advise(Advice advice) {
        if (lane_.ring->advice.load(std::memory_order_relaxed) != advice)
            lane_.ring->advice.store(advice, std::memory_order_relaxed);
    }

    void set_state(ReaderState reader_state) { lane_.ring->reader_state.store(reader_state); }
    uint32_t slots_read() const { return at_.slots; }

private:
    static constexpr size_t kPrefetchedBytes = 1024; // these load while the protocol matches the frame

    // Both give null for a frame that lies out of bounds.
    const std::byte* join_pair(uint32_t size, JoinedFrame& joined) {
        if (size > sizeof joined || at_.index + 1 == kSlots) return nullptr;
        std::memcpy(joined.first, lane_.ring->slots[at_.index].frame, sizeof joined.first);
        at_.advance();
        std::memcpy(joined.second, lane_.ring->slots[at_.index].frame, sizeof joined.second);
        return joined.bytes();
    }

    [[gnu::noinline]] const std::byte* find_in_bulk(const Slot& slot, SlotHeader header) {
        const size_t offset = header.bulk_line * kCacheLine;
        if (header.size > kMaxFrame || offset + header.size > lane_.bulk_bytes) return nullptr;
        if (header.size >= kLongFill) note_trial(slot, lane_.bulk + offset + header.size);
        for (size_t line = 0; line < std::min<size_t>(header.size, kPrefetchedBytes); line += kCacheLine) {
            __builtin_prefetch(lane_.bulk + offset + line);
        }
        return lane_.bulk + offset;
    }

    void note_trial(const Slot& slot, const std::byte* end_of_frame) {
        Trial trial;
        std::memcpy(&trial, slot.frame, sizeof trial);
        take_trial(end_of_frame, 0); // of an earlier frame in this place, if that was not drained
        const bool is_valid = trial.fill != 0 && trial.stores <= Stores::non_temporal;
        if (is_valid) trials_[static_cast<size_t>(trial.stores)] = {end_of_frame, trial};
    }

    struct TakenTrial {
        const std::byte* end_of_frame = nullptr;
        Trial trial;
    };

    Lane lane_;
    RingCursor at_;
    uint32_t released_ = 0;
    std::array<TakenTrial, 2> trials_; // the last of each kind of stores
};

// The part of a bulk area that is in use, as a ring of bytes. Only touched pages cost memory, so it
// starts at one page and widens when frames queue up in it.
class BulkWindow {
public:
    // All the windows of a link draw on one budget for width beyond what their frames need.
    explicit BulkWindow(size_t& budget) : budget_(budget) {}
    BulkWindow(const BulkWindow&) = delete;
    ~BulkWindow() { reset(); }

    // Gives the offset of `size` bytes, which start on a cache line.
    std::optional<uint32_t> take(uint32_t size) {
        size = in_whole_lines(size);
        const bool wrapped = head_ < tail_;
        const uint32_t start = wrapped || head_ + size <= width_ ? head_ : 0;
        if ((wrapped || start != head_) && start + size >= tail_) return std::nullopt;
        head_ = start + size;
        return start;
    }

    uint32_t head() const { return head_; }
    void free_up_to(uint32_t former_head) { tail_ = former_head; }

    void widen_for(uint32_t frame_size);
    void widen_if_busy(uint32_t most);
    void widen_for_gaps();
    void reset();
    // After reset(), makes the window look full until the next free_up_to().
    void block() { tail_ = 1; }

    bool widened() const { return width_ > kLeastWidth; }
    bool has_room_for_gaps() const { return width_ >= kWidthForGaps; }
    uint32_t width() const { return width_; }

private:
    static constexpr uint32_t kLeastWidth = 4096;
    static constexpr uint32_t kWidthForGaps = 32 << 10;

    void borrow(uint32_t bytes);

    uint32_t head_ = 0;
    uint32_t tail_ = 0; // equal to head_ only when nothing is in use
    uint32_t width_ = kLeastWidth;
    uint32_t borrowed_ = 0;
    size_t& budget_;
};

class RingWriter {
public:
    explicit RingWriter(size_t& bulk_budget) : bulk_(bulk_budget) {}

    void attach(const Lane& lane) { lane_ = lane; }
    void set_window(uint32_t slots) {
        assert(slots <= kSlots);
        window_ = slots;
    }

    // These go by what the reader had consumed at the last refresh(), and so read no line of the reader's.
    bool has_slot() const { return in_flight() < window_; }
    std::byte* reserve_in_slots(uint32_t size) {
        if (size <= sizeof Slot::frame && has_slot()) [[likely]] {
            reserved_ = size;
            return lane_.ring->slots[at_.index].frame;
        }
        if (!has_pair_for(size)) return nullptr;
        reserved_ = size | uint32_t{kPaired} << 16;
        return bounce_.bytes();
    }
    std::byte* reserve(uint32_t size);

    // For the long frame that is reserved.
    void mark_trial(Trial trial) { trial_ = trial; }

    void commit() {
        Slot& slot = lane_.ring->slots[at_.index];
        const SlotHeader header{at_.lap, static_cast<uint16_t>(reserved_),
                                static_cast<uint16_t>(reserved_ >> 16)};
        if (header.size > sizeof slot.frame) [[unlikely]] {
            if (header.bulk_line == kPaired) {
                fill_pair(slot, bounce_.bytes(), sizeof bounce_);
            } else {
                // Only now, or the polling reader would take the slot's cache line back before the header.
                std::memcpy(slot.frame, &trial_, sizeof trial_);
                trial_ = {};
            }
        }
        publish(slot, header);
    }

    // Reserves, fills and commits a frame of 16 bytes or more. False if it cannot go in slots now.
    [[gnu::always_inline]] bool put(const std::byte* frame, size_t size) {
        Slot& slot = lane_.ring->slots[at_.index];
        if (size <= sizeof slot.frame) [[likely]] {
            if (!has_slot()) return false;
            reserved_ = size;
            copy_exactly(slot.frame, frame, size);
            publish(slot, {at_.lap, static_cast<uint16_t>(size)});
            return true;
        }
        if (!has_pair_for(size) || size < sizeof slot.frame + kStep) return false;
        reserved_ = size | uint32_t{kPaired} << 16;
        const SlotHeader header{at_.lap, static_cast<uint16_t>(size), kPaired};
        fill_pair(slot, frame, size);
        publish(slot, header);
        return true;
    }

    // Called when frames have arrived on the opposite lane. In ping-pong a reply comes next, so this
    // prefetches the next send slot while the application works. That does not help a frame of two slots.
    // True if the traffic looks like ping-pong.
    bool note_arrival() {
        const uint32_t sent = at_.slots - std::exchange(slots_at_arrival_, at_.slots);
        const bool in_ping_pong = sent != 0 && sent <= kBurst && reserved_ >> 16 != kPaired;
        if (in_ping_pong) prefetch_for_writing(lane_.ring->slots[at_.index].frame[0]);
        return in_ping_pong;
    }

    // Learns how far the reader has come. False if it names a frame that it cannot have reached.
    bool refresh();

    // After a refresh(), tries again with as wide a bulk window as it may have.
    std::byte* reserve_widening(uint32_t size);

    // Asks the reader to ring the doorbell when it has consumed more than the last refresh() saw.
    void want_room();
    void stop_wanting_room();
    bool wants_room() const { return wants_room_; }
    bool room_came() const { return lane_.ring->consumed.load() != stuck_at_; }

    // Whether no frame has needed the bulk pages since the last call. refresh() must precede.
    bool has_idle_bulk();
    // One of these may follow. With the second, long frames wait until the reader has done it.
    void free_bulk();
    void ask_reader_to_free_bulk();

    ReaderState reader_state() const { return lane_.ring->reader_state.load(std::memory_order_acquire); }
    Advice advice() const { return lane_.ring->advice.load(std::memory_order_relaxed); }
    uint32_t in_flight() const { return at_.slots - consumed_; }
    uint32_t window() const { return window_; }
    uint32_t bulk_width() const { return bulk_.width(); }

private:
    static constexpr size_t kStep = 16;
    static constexpr uint32_t kBurst = 2;
    static constexpr uint32_t kSlotsAhead = 8;

    bool suits_pair(uint32_t size) const { return size <= kMaxPairedFrame && at_.index + 1 < kSlots; }

    bool has_pair_for(uint32_t size) const { return suits_pair(size) && in_flight() + 2 <= window_; }

    // Copies from kStep bytes up to a slot's worth, without calling memcpy. It copies no byte past the frame,
    // since the peer must not see those.
    [[gnu::always_inline]] static void copy_exactly(std::byte* to, const std::byte* from, size_t size) {
        copy_step(to, from);
        if (size > 2 * kStep) copy_step(to + kStep, from + kStep);
        if (size > 3 * kStep) copy_step(to + 2 * kStep, from + 2 * kStep);
        copy_step(to + size - kStep, from + size - kStep);
    }

    // The frame has just been built word by word. A wider load could not be served from those stores, and
    // would wait for all earlier ones, among them the last frame's to a line that the reader holds.
    [[gnu::always_inline]] static void copy_step(std::byte* to, const std::byte* from) {
        std::memcpy(to, from, kStep / 2);
        std::atomic_signal_fence(std::memory_order_seq_cst); // or the compiler would join the two
        std::memcpy(to + kStep / 2, from + kStep / 2, kStep / 2);
    }

    // The polling reader keeps pulling the first slot's cache line back. So all stores to that slot come
    // last, and together.
    [[gnu::always_inline]] void fill_pair(Slot& first, const std::byte* frame, size_t size) {
        assert(at_.index + 1 < kSlots);
        Slot& second = (&first)[1];
        prefetch_for_writing(first.frame[0]);
        second.header.store({.lap = at_.lap}, std::memory_order_relaxed);
        copy_exactly(second.frame, frame + sizeof first.frame, size - sizeof first.frame);
        std::atomic_signal_fence(std::memory_order_seq_cst);
        copy_exactly(first.frame, frame, sizeof first.frame);
        advance(second);
    }

    void publish(Slot& slot, SlotHeader header) {
        assert(in_flight() < kSlots);
        slot.header.store(header, std::memory_order_release);
        bulk_heads_[at_.index] = bulk_.head() / kCacheLine;
        advance(slot);
    }

    // Slots are prefetched only in a burst. In ping-pong that would take lines from the reader, which would
    // then miss the cache when it checks the next slot. A reader that keeps up takes lines back, as its
    // processor reads ahead, so the nearest slots are asked for again.
    void advance(const Slot& written) {
        at_.advance();
        if (at_.slots - slots_at_arrival_ <= kBurst) return;
        const auto* line = reinterpret_cast<const std::byte*>(&written);
        prefetch_for_writing(line[2 * kCacheLine]); // past the last slot, it is still within the lane
        prefetch_for_writing(line[4 * kCacheLine]);
        const uint32_t ahead = at_.index + kSlotsAhead;
        prefetch_for_writing(lane_.ring->slots[ahead < kSlots ? ahead : ahead - kSlots].frame[0]);
    }

    std::byte* in_bulk(uint32_t position, uint32_t size) const;
    void prefetch_next_in_bulk(uint32_t size, uint32_t room) const;

    Lane lane_;
    RingCursor at_;
    uint32_t slots_at_arrival_ = 0;
    uint32_t consumed_ = 0;
    uint32_t window_ = 0;
    uint32_t stuck_at_ = 0;
    uint32_t reserved_ = 0; // the header's size and bulk line, as one word so that the store forwards
    Trial trial_;
    bool wants_room_ = false;
    bool bulk_used_ = false;
    JoinedFrame bounce_{}; // a frame for two slots is built here
    BulkWindow bulk_;
    std::array<uint16_t, kSlots> bulk_heads_{}; // the bulk head after each slot's frame, in cache lines
};

} // namespace ibx::shm
