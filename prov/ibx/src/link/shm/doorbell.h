#pragma once

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstdint>

#include "support/handles.h"

// A link's doorbell: one page, shared with all its peers, in which they mark the parked connections that have
// new frames or room. Any peer can write anything there, so it is only a hint.
namespace ibx::shm {

// Connections are split into groups. The low half of the first word has a bit for each group. The high half
// numbers the link's current sleep, and is 0 while it is awake. Each group has a bitmap of the members that
// rang, so ringing costs the same with any number of connections. Member 0 sets no bit and is always checked,
// so a link with few peers touches only one cache line.
class Doorbell {
public:
    static constexpr unsigned kGroups = 32;
    static constexpr unsigned kMembers = 15 * 64;
    static constexpr unsigned kBits = kGroups * kMembers;

private:
    struct Shared {
        std::atomic<uint64_t> word;
        alignas(128) std::atomic<uint64_t> members[kGroups][kMembers / 64];
        alignas(128) std::atomic<uint32_t> copies;
    };

public:
    static constexpr size_t kBytes = sizeof(Shared);

    // The bit that one connection's peer sets.
    struct Bit {
        static Bit number(size_t index) {
            return {static_cast<uint8_t>(index % kGroups), static_cast<uint16_t>(index / kGroups % kMembers)};
        }

        uint8_t group;
        uint16_t member;
    };

    Doorbell() = default;
    explicit Doorbell(Mapping page) : page_(std::move(page)) {}

    // Called by a peer. Gives the number of the owner's current sleep, or 0 if it is awake.
    uint32_t ring(Bit bit) const {
        if (bit.member != 0)
            shared().members[bit.group][bit.member / 64].fetch_or(uint64_t{1} << bit.member % 64);
        return word().fetch_or(uint64_t{1} << bit.group) >> kGroups;
    }

    bool rung() const { return (word().load(std::memory_order_relaxed) & kGroupBits) != 0; }
    uint32_t take_groups() const { return word().fetch_and(~kGroupBits); }
    uint32_t set_sleep_and_take_groups(uint32_t sleep) const {
        return word().exchange(uint64_t{sleep} << kGroups);
    }
    void end_sleep() const { word().fetch_and(kGroupBits); }

    // The owner counts the start and the end of each long copy that it takes in, from whichever peer. That
    // shows the others whether its core is free to fill frames.
    void count_copy() const { shared().copies.store(copies() + 1, std::memory_order_relaxed); }
    uint32_t copies() const { return shared().copies.load(std::memory_order_relaxed); }

    // Clears the bitmaps of `groups`, and calls `visit` with the number of each connection there that may
    // have rung. Only the first `in_use` numbers are looked for.
    void take_bits(uint32_t groups, size_t in_use, auto visit) const {
        const size_t words = in_use <= kGroups ? 0 : (std::min<size_t>(in_use, kBits) - 1) / kGroups / 64 + 1;
        for (; groups != 0; groups &= groups - 1) {
            const size_t group = std::countr_zero(groups);
            visit(group);
            for (size_t index = 0; index < words; ++index) {
                std::atomic<uint64_t>& bitmap = shared().members[group][index];
                for (uint64_t bits = bitmap.load() ? bitmap.exchange(0) : 0; bits != 0; bits &= bits - 1)
                    visit((index * 64 + std::countr_zero(bits)) * kGroups + group);
            }
        }
    }

private:
    static constexpr uint64_t kGroupBits = UINT32_MAX;

    Shared& shared() const { return *reinterpret_cast<Shared*>(page_.data()); }
    std::atomic<uint64_t>& word() const { return shared().word; }

    Mapping page_;
};

} // namespace ibx::shm
