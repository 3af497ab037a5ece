#pragma once

#include <new>
#include <utility>

#include "link/datagram/wire.h"
#include "link/link.h"

// The memory of frames that await their ack, and of packets that have come early. It is not registered, so a
// peer that is stopped pins none.
namespace ibx::datagram {

// `to` has room for the longest. Copies of a fixed size need no call.
[[gnu::always_inline]] inline void copy_short(std::byte* to, const ShortFrame& frame) {
    constexpr size_t kUsual = 32;
    const bool is_longer = frame.size > kUsual;
    std::memcpy(to, frame.bytes, kUsual);
    if (is_longer) std::memcpy(to + kUsual, frame.bytes + kUsual, sizeof frame.bytes - kUsual);
}

struct Chunk {
    std::byte* data() { return reinterpret_cast<std::byte*>(this + 1); }

    Chunk* next;
    uint32_t sequence; // of its first packet
    uint16_t size;
    uint8_t packets;
    PacketType type : 6;
    bool confirm : 1; // as FrameFlags::confirm
    bool recycled : 1;
};

// Recycles the small ones, so that a short message allocates nothing.
class Chunks {
public:
    Chunks() = default;
    Chunks(const Chunks&) = delete;
    ~Chunks() {
        free_spent();
        while (spares_) operator delete(std::exchange(spares_, spares_->next));
    }

    // Null if there is no memory.
    Chunk* take(size_t room) noexcept {
        if (room > kSmall || !spares_) [[unlikely]]
            return allocate(room);
        return take_spare();
    }
    // A spare one has room for a ShortFrame's bytes and their stamp.
    bool has_spare() const { return spares_; }
    Chunk* take_spare() noexcept {
        --spare_count_;
        return std::exchange(spares_, spares_->next);
    }
    void give(Chunk* chunk) noexcept {
        if (!chunk->recycled || spare_count_ == kMostSpares) return operator delete(chunk);
        ++spare_count_;
        chunk->next = std::exchange(spares_, chunk);
    }
    void give_all(Chunk* first) noexcept {
        while (first) give(std::exchange(first, first->next));
    }

    // For one that an event points into. It stays as it is until free_spent().
    void spend(Chunk* chunk) noexcept { chunk->next = std::exchange(spent_, chunk); }
    bool has_spent() const { return spent_; }
    void free_spent() noexcept { give_all(std::exchange(spent_, nullptr)); }

private:
    static constexpr size_t kSmall = sizeof ShortFrame::bytes + sizeof(uint64_t); // with its stamp
    static constexpr unsigned kMostSpares = 256;

    [[gnu::noinline]] static Chunk* allocate(size_t room) noexcept try {
        return new (operator new(sizeof(Chunk) + std::max(room, kSmall))) Chunk{.recycled = room <= kSmall};
    } catch (const std::bad_alloc&) {
        return nullptr;
    }

    Chunk* spares_ = nullptr;
    Chunk* spent_ = nullptr;
    unsigned spare_count_ = 0;
};

} // namespace ibx::datagram
