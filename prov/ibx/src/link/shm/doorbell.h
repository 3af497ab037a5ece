#pragma once

#include <atomic>
#include <cstdint>

#include "support/handles.h"

namespace ibx::shm {

// One word that a link shares with all its peers. In the low half they mark the groups of parked
// connections that have news. The high half numbers the link's sleep, and is 0 while it is awake.
class Doorbell {
    struct Shared {
        std::atomic<uint64_t> word;
    };

public:
    static constexpr size_t kBytes = sizeof(Shared);
    static constexpr unsigned kGroups = 32;

    Doorbell() = default;
    explicit Doorbell(Mapping page) : page_(std::move(page)) {}

    // For peers. Gives the number of the sleep that the owner must be woken from.
    uint32_t ring(unsigned group) const { return word().fetch_or(uint64_t{1} << group) >> kGroups; }

    bool rung() const { return (word().load(std::memory_order_relaxed) & kGroupBits) != 0; }
    uint32_t take_groups() const { return word().fetch_and(~kGroupBits); }
    uint32_t set_sleep_and_take_groups(uint32_t sleep) const {
        return word().exchange(uint64_t{sleep} << kGroups);
    }
    void end_sleep() const { word().fetch_and(kGroupBits); }

private:
    static constexpr uint64_t kGroupBits = UINT32_MAX;

    Shared& shared() const { return *reinterpret_cast<Shared*>(page_.data()); }
    std::atomic<uint64_t>& word() const { return shared().word; }

    Mapping page_;
};

} // namespace ibx::shm
