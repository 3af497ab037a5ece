#pragma once

#include <map>
#include <memory>
#include <mutex>

#include "memory/pages.h"
#include "memory/placement.h"
#include "memory/registrar.h"
#include "memory/unmap_monitor.h"
#include "support/list.h"
#include "support/statistics.h"

// A device's memory registration (MR) cache. It never gives out a registration whose pages the application
// has unmapped.
namespace ibx {

// libfabric's FI_MR_CACHE_* variables.
struct CacheLimits {
    size_t bytes;
    size_t count; // 0 turns caching off

    // Throws a Failure that names the variable with a bad value.
    static CacheLimits from_environment();
};

// Makes all of one device's registrations, and keeps those of the application's buffers for as long as
// their pages stay mapped. Any thread may call it, and it outlives its leases and pools.
class RegistrationCache {
    struct Entry;

public:
    // Copying this much on both sides costs less than one registration. docs/memory.md has the measurement.
    static constexpr size_t kCopyLimit = 64 << 10;
    static constexpr size_t kMostBounceBuffers = 64;

    // What to do about memory that cannot be cached.
    enum class IfUncached : bool { pin, decline };

    // Keeps a range registered.
    class Lease {
    public:
        Lease() = default;
        explicit operator bool() const { return bool(entry_); }
        AdapterKeys keys() const { return entry_->registration.keys(); }
        std::byte* bounce_buffer() const { return entry_->own_memory.data(); } // or null
        Lease share() const noexcept;

    private:
        friend class RegistrationCache;
        struct Return {
            void operator()(Entry* entry) const noexcept { entry->cache.release(*entry); }
        };

        explicit Lease(Entry& entry) : entry_(&entry) { ++entry.users; }
        std::unique_ptr<Entry, Return> entry_;
    };

    RegistrationCache(Registrar& registrar, const Placement& placement, const Settings& settings,
                      CacheLimits limits = CacheLimits::from_environment());
    RegistrationCache(const RegistrationCache&) = delete;
    ~RegistrationCache();

    // False means that the data must be copied instead. Memory that cannot be cached is registered
    // for this lease only, or declined.
    Lease acquire(const void* start, size_t size, Access access,
                  IfUncached choice = IfUncached::pin) noexcept;

    // kCopyLimit registered bytes of ibx's own, for either end of a transfer. False if there are none to
    // spare.
    Lease lend_bounce_buffer() noexcept;

    // Takes over a registration that was made elsewhere, for as long as it has leases. Throws bad_alloc.
    Lease adopt(Registration registration);

    // For fi_mr_reg: never cached, so its bounds are exact and destroying it revokes its keys.
    Registration register_exactly(void* start, size_t size, Access access) noexcept;

    // The same for a Loan, whose pages stay where they are.
    Registration register_at(void* start, size_t size, Access access, uint64_t iova) noexcept;

    // For ibx's own memory. Like those above, it evicts idle entries until the range fits.
    Registration pin(void* start, size_t size, Access access, Iova iova = {}) noexcept;

    // Lets go of memory that the application has unmapped. Call it now and then; it never waits.
    void service() noexcept;

    // Unpins idle entries, the least recently used first, until `bytes` are freed. False if none was idle.
    bool evict(size_t bytes = SIZE_MAX) noexcept;

    // The memlock limit is the process's, so a cache with no idle entry of its own may evict another's. That
    // one's lock comes second. Call this before the first use.
    void evict_also_from(RegistrationCache& other) { other_ = &other; }

    const Placement& placement() const { return placement_; }
    void report(Statistics& statistics) const;

private:
    // Owned by the index while it is cached, and by its leases after that. Linked while it is idle.
    // A bounce buffer is owned by its lease or by `spare_`.
    struct Entry : Hook<> {
        RegistrationCache& cache;
        PageRange pages;
        Access access;
        Mapping own_memory; // only of a bounce buffer
        Registration registration;
        unsigned users = 0;
        bool cached = false;
    };

    // No entry contains another of the same access, so their ends are in order too.
    using Index = std::map<std::pair<Access, uintptr_t>, Entry*>;

    Entry* find(PageRange pages, Access access) const noexcept;
    Lease register_on_miss(PageRange pages, Access access, bool may_cache, IfUncached choice);
    UnmapMonitor::Watch watch(PageRange pages);
    bool drop_spare_buffers() noexcept;
    bool make_room(size_t bytes) noexcept;
    void insert(Entry& entry);
    void invalidate(PageRange lost, Access access) noexcept;
    void forget(Entry& entry) noexcept;
    void release(Entry& entry) noexcept;
    Registration pin_for_application(void* start, size_t size, Access access, Iova iova = {}) noexcept;

    mutable std::recursive_mutex mutex_;
    Registrar& registrar_;
    Placement placement_;
    bool move_pages_;
    CacheLimits limits_;
    RegistrationCache* other_ = nullptr;

    UnmapMonitor* monitor_ = nullptr; // from the first miss on
    uint64_t unmaps_seen_ = 0;

    Index index_;
    List<Entry> idle_;
    size_t cached_bytes_ = 0;
    List<Entry> spare_;
    size_t bounce_buffers_ = 0;
    bool warned_ = false;

    struct {
        uint64_t registrations, failures, declined, hits, evictions, invalidations, scans, near_bytes,
            far_bytes;
    } counts_{};
};

} // namespace ibx
