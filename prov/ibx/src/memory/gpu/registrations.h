#pragma once

#include <set>

#include "memory/gpu/direct.h"
#include "memory/registration_cache.h"

namespace ibx::gpu {

// A device's registrations of GPU memory. Those for transfers are cached by the allocation's id, so a buffer
// that is freed and allocated again at the same address never finds the old one. Any thread may use it.
class Registrations final : private Registrar {
public:
    // `cache` is the same device's. Throws Failure.
    Registrations(Direct& its_direct, RegistrationCache& cache) : direct(its_direct), cache_(cache) {}

    // False means that the data must be staged. Only plain allocations are registered this way.
    RegistrationCache::Lease acquire(const std::byte* start, size_t size, Access access) noexcept;

    // For a region. Its bounds are exact, and destroying it revokes its keys. Freeing its memory does so too,
    // a little later.
    Registration register_region(const Range& range, Access access) noexcept;

    // A registration keeps its memory allocated, so call this every second. It drops those that were freed.
    void sweep() noexcept;

    // Throws a Failure that says why, unless the adapter can write and read the calling thread's GPU.
    void try_out();

    // For an endpoint that forbids CUDA calls. From then on regions start no work on a GPU, and the driver is
    // not asked whether they were freed.
    void avoid_driver_calls() { avoids_driver_calls_ = true; }
    bool avoids_driver_calls() const { return avoids_driver_calls_; }

    bool is_of(const RegistrationCache& device) const { return &device == &cache_; }

    Direct& direct;

private:
    using Key = std::tuple<uint64_t, Access, const std::byte*, size_t>; // id, access, start and size
    struct Entry {
        RegistrationCache::Lease lease; // false if the registration has failed
        uint64_t last_use;
        unsigned sweeps = 0;
    };

    struct OfRegion {
        Registration registration;
        uint64_t id; // of its allocation
    };

    Pin pin(void*, size_t, Access, uint64_t) noexcept override { return {.error = EOPNOTSUPP}; }
    void unpin(void* of_region) noexcept override;

    Registration register_exactly(Range range, Access access) noexcept;
    Registration register_or_warn(const Range& range, Access access) noexcept;
    void drop_freed(size_t most_in_vain) noexcept;

    RegistrationCache& cache_;
    const size_t most_entries_ = CacheLimits::from_environment().count;
    std::atomic<bool> avoids_driver_calls_ = false;
    std::atomic<bool> has_passed_trial_ = false;
    std::recursive_mutex mutex_;
    std::map<Key, Entry> entries_;
    std::set<std::pair<uint64_t, OfRegion*>> of_regions_; // those that are still registered, by id
    std::map<uint64_t, const std::byte*> watched_;        // an address in each allocation, by id
    uint64_t last_looked_at_ = 0;
    uint64_t uses_ = 0;
    bool has_warned_ = false;
};

} // namespace ibx::gpu
