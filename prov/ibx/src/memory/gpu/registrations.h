#pragma once

#include "memory/gpu/direct.h"
#include "memory/registration_cache.h"

namespace ibx::gpu {

// A device's registrations of GPU memory. Those for transfers are cached by the allocation's id, so a buffer
// that is freed and allocated again at the same address never finds the old one. Any thread may use it.
class Registrations {
public:
    // `cache` is the same device's. Throws Failure.
    Registrations(Direct& its_direct, RegistrationCache& cache) : direct(its_direct), cache_(cache) {}

    // False means that the data must be staged. Only plain allocations are registered this way.
    RegistrationCache::Lease acquire(const std::byte* start, size_t size, Access access) noexcept;

    // Never cached, so its bounds are exact and destroying it revokes its keys.
    Registration register_exactly(Range range, Access access) noexcept;

    // A registration keeps its memory allocated, so call this every second. It drops those that were freed.
    void sweep() noexcept;

    // Throws a Failure that says why, unless the adapter can write and read the calling thread's GPU.
    void try_out();

    bool is_of(const RegistrationCache& device) const { return &device == &cache_; }

    Direct& direct;

private:
    using Key = std::tuple<uint64_t, Access, const std::byte*, size_t>; // id, access, start and size
    struct Entry {
        RegistrationCache::Lease lease; // false if the registration has failed
        uint64_t last_use;
        unsigned sweeps = 0;
    };

    Registration pin(const Range& range, Access access) noexcept;

    RegistrationCache& cache_;
    const size_t most_entries_ = CacheLimits::from_environment().count;
    std::recursive_mutex mutex_;
    std::map<Key, Entry> entries_;
    uint64_t uses_ = 0;
    bool has_warned_ = false;
};

} // namespace ibx::gpu
