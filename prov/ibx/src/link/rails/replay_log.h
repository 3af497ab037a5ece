#pragma once

#include <cassert>

#include "link/verbs/wire.h"

// Copies of the frames that a channel has sent and the peer's software has not yet taken. They lie in blocks
// from the worker's pool, so an idle channel holds none.
namespace ibx::rails {

struct LogBlock {
    std::byte* data() { return reinterpret_cast<std::byte*>(this + 1); }

    LogBlock* next;
    uint32_t first; // the number of its first frame
    bool large;
};

class BlockPool {
public:
    static constexpr size_t kSmall = 2048;
    static constexpr size_t kLarge = verbs::kBufferSize;

    BlockPool() = default;
    BlockPool(const BlockPool&) = delete;
    ~BlockPool();

    LogBlock* take(bool large) noexcept; // null if there is no memory
    void give(LogBlock* block) noexcept;
    // Frees those that nobody has needed since the last call.
    void trim() noexcept;
    size_t bytes_in_use() const { return bytes_in_use_; }

private:
    struct Spares {
        LogBlock* first = nullptr;
        size_t count = 0;
        size_t fewest = 0;
    };
    void add_spares(bool large) noexcept;
    static void free(Spares& spares, size_t count) noexcept;

    Spares spares_[2]; // by LogBlock::large
    size_t bytes_in_use_ = 0;
};

class ReplayLog {
public:
    // It stands before each frame.
    struct [[gnu::packed]] Entry {
        Bytes frame() const { return {reinterpret_cast<const std::byte*>(this + 1), size}; }

        uint32_t size;
        uint32_t confirm; // as FrameFlags::confirm
    };

    uint32_t sent() const { return sent_; }
    uint32_t acked() const { return acked_; }
    uint32_t unacked() const { return sent_ - acked_; }
    // Takes the peer's count of frames, unless it is an old one. False if it is beyond what was sent.
    bool acknowledge(uint32_t count) {
        if (int32_t(count - sent_) > 0) return false;
        if (int32_t(count - acked_) > 0) acked_ = count;
        return true;
    }
    void resume_at(uint32_t count) { sent_ = acked_ = count; } // of a new log
    void free_acked(BlockPool& pool) noexcept;
    void clear(BlockPool& pool) noexcept {
        acked_ = sent_;
        free_acked(pool);
    }

    // A short frame is copied in one of two fixed lengths, so it needs room for the longer.
    bool has_room_for_short() const { return tail_ < short_limit_; }
    bool has_room(size_t size) const {
        return tail_ && size_t(short_limit_ + kShortRoom - tail_) > std::max(stride(size), kShortRoom);
    }
    bool add_block(BlockPool& pool, size_t size) noexcept;

    [[gnu::always_inline]] void add_short(const decltype(ShortFrame::bytes)& bytes, size_t size) {
        constexpr size_t kUsual = 32;
        std::byte* const to = add_entry(size, false);
        std::memcpy(to, bytes, kUsual);
        if (size > kUsual) std::memcpy(to + kUsual, bytes + kUsual, sizeof bytes - kUsual);
    }
    void add(Bytes frame, bool confirm) {
        std::memcpy(add_entry(frame.size(), confirm), frame.data(), frame.size());
    }

    // Zeroes the last 8 bytes of the frame that made sent() that number. It must be unacked.
    void blank_end_of(uint32_t number) {
        for_newest(sent_ - number + 1, [](Entry& entry) {
            std::memset(reinterpret_cast<std::byte*>(&entry + 1) + entry.size - sizeof(uint64_t), 0,
                        sizeof(uint64_t));
            return false;
        });
    }

    // Gives `visit` the newest `count` entries, the oldest first, for as long as it returns true.
    void for_newest(uint32_t count, auto visit) {
        assert(count <= unacked());
        const uint32_t start = sent_ - count;
        for (LogBlock* block = oldest_; block; block = block->next) {
            const uint32_t end = end_of(*block);
            if (int32_t(end - start) <= 0) continue;
            std::byte* at = block->data();
            for (uint32_t number = block->first; number != end; ++number) {
                Entry& entry = *std::launder(reinterpret_cast<Entry*>(at));
                if (int32_t(number - start) >= 0 && !visit(entry)) return;
                at += stride(entry.size);
            }
        }
    }

private:
    static constexpr size_t kShortRoom = sizeof(Entry) + sizeof ShortFrame::bytes;
    static constexpr size_t stride(size_t size) { return sizeof(Entry) + size; }

    uint32_t end_of(const LogBlock& block) const { return block.next ? block.next->first : sent_; }
    [[gnu::always_inline]] std::byte* add_entry(size_t size, bool confirm) {
        assert(has_room(size));
        std::byte* const at = std::exchange(tail_, tail_ + stride(size));
        ++sent_;
        const uint64_t entry = size | uint64_t{confirm} << 32;
        std::memcpy(at, &entry, sizeof entry);
        return at + sizeof entry;
    }

    std::byte* tail_ = nullptr;
    std::byte* short_limit_ = nullptr; // kShortRoom before the end of the newest block
    uint32_t sent_ = 0;
    uint32_t acked_ = 0;
    LogBlock* oldest_ = nullptr;
    LogBlock* newest_ = nullptr;
};

} // namespace ibx::rails
