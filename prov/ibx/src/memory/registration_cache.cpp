#include "memory/registration_cache.h"

#include <sys/mman.h>

#include <cassert>
#include <cstdlib>

#include "memory/memlock.h"
#include "support/failure.h"
#include "support/log.h"
#include "support/parse.h"
#include "support/threads/cancellation.h"

namespace ibx {
namespace {

using Watch = UnmapMonitor::Watch;

constexpr size_t kDefaultCount = 4096;
constexpr Access kFullAccess =
    Access::local_write | Access::remote_read | Access::remote_write | Access::relaxed;

std::string_view variable(const char* name) {
    const char* text = std::getenv(name);
    return trimmed(text ? text : "");
}

std::optional<size_t> size_in(const char* name) try {
    if (variable(name).empty()) return std::nullopt;
    return parse_size(variable(name));
} catch (const Failure& failure) {
    fail(FI_EINVAL, name, "=", quote(variable(name)), ": ", failure.what());
}

// Half of what may be pinned, since queues, pools and other libraries need the rest.
size_t default_bytes() { return memlock_limit().value_or(sysconf(_SC_PHYS_PAGES) * page_size()) / 2; }

} // namespace

CacheLimits CacheLimits::from_environment() {
    const size_t bytes = size_in("FI_MR_CACHE_MAX_SIZE").value_or(0);
    const size_t count = size_in("FI_MR_CACHE_MAX_COUNT").value_or(kDefaultCount);
    const bool disabled = equal_ignoring_case(variable("FI_MR_CACHE_MONITOR"), "disabled");
    return {bytes ? bytes : default_bytes(), disabled ? 0 : count};
}

RegistrationCache::RegistrationCache(Registrar& registrar, const Placement& placement,
                                     const Settings& settings, CacheLimits limits)
    : registrar_(registrar), placement_(placement), move_pages_(settings.move_pages), limits_(limits) {}

RegistrationCache::~RegistrationCache() {
    other_ = nullptr;
    evict();
    drop_spare_buffers();
    assert(index_.empty() && cached_bytes_ == 0 && bounce_buffers_ == 0 && "a lease outlives its cache");
}

RegistrationCache::Lease RegistrationCache::acquire(const void* start, size_t size, Access access,
                                                    IfUncached choice) noexcept try {
    const PageRange pages = PageRange::around(start, size);
    if (pages.end <= pages.start) return {};
    const std::lock_guard lock(mutex_);
    const bool trusted = index_.empty() || monitor_->settled();
    service();
    Entry* entry = find(pages, access);
    if (!entry || !trusted) return register_on_miss(pages, access, !entry, choice);
    ++counts_.hits;
    assert(entry->cached && entry->linked() == (entry->users == 0));
    entry->unlink();
    return Lease(*entry);
} catch (const std::bad_alloc&) {
    return {};
}

RegistrationCache::Lease RegistrationCache::lend_bounce_buffer() noexcept try {
    const std::lock_guard lock(mutex_);
    if (!spare_.empty()) return Lease(spare_.pop_front());
    if (bounce_buffers_ == kMostBounceBuffers) return {};
    const Uncancellable uncancellable;
    Mapping memory(kCopyLimit, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS);
    placement_.bind(memory.data(), memory.size());
    Registration registration = pin(memory.data(), memory.size(), Access::local_write);
    if (!registration) return {};
    Lease lease(*new Entry{{}, *this, {}, Access::local_write, std::move(memory), std::move(registration)});
    ++bounce_buffers_;
    return lease;
} catch (const std::exception&) {
    return {};
}

RegistrationCache::Lease RegistrationCache::adopt(Registration registration) {
    const std::lock_guard lock(mutex_);
    ++(registration ? counts_.registrations : counts_.failures);
    if (!registration) return {};
    return Lease(*new Entry{{}, *this, {}, Access::none, {}, std::move(registration)});
}

RegistrationCache::Lease RegistrationCache::Lease::share() const noexcept {
    if (!entry_) return {};
    const std::lock_guard lock(entry_->cache.mutex_);
    return Lease(*entry_);
}

bool RegistrationCache::drop_spare_buffers() noexcept {
    const bool any = !spare_.empty();
    for (; !spare_.empty(); --bounce_buffers_) delete &spare_.pop_front();
    return any;
}

Registration RegistrationCache::register_exactly(void* start, size_t size, Access access) noexcept {
    if (move_pages_) placement_.move(start, size);
    const std::lock_guard lock(mutex_);
    return pin_for_application(start, size, access);
}

Registration RegistrationCache::register_at(void* start, size_t size, Access access, uint64_t iova) noexcept {
    const std::lock_guard lock(mutex_);
    return pin_for_application(start, size, access, iova);
}

Registration RegistrationCache::pin(void* start, size_t size, Access access, Iova iova) noexcept {
    const std::lock_guard lock(mutex_);
    service();
    for (;;) {
        Registration registration(registrar_, start, size, access, iova);
        if (registration || !is_shortage(registration.error()) || !evict(size)) return registration;
    }
}

void RegistrationCache::service() noexcept {
    const std::unique_lock lock(mutex_, std::try_to_lock);
    if (!lock || !monitor_) return;
    while (const auto lost = monitor_->next(unmaps_seen_)) {
        for (unsigned access = 0; access <= unsigned(kFullAccess); ++access)
            invalidate(lost->pages, Access(access));
    }
}

bool RegistrationCache::evict(size_t bytes) noexcept {
    const std::lock_guard lock(mutex_);
    if (idle_.empty()) return (bytes > 0 && drop_spare_buffers()) || (other_ && other_->evict(bytes));
    const size_t before = cached_bytes_;
    do {
        forget(idle_.pop_front());
        ++counts_.evictions;
    } while (!idle_.empty() && before - cached_bytes_ < bytes);
    return true;
}

void RegistrationCache::report(Statistics& statistics) const {
    const std::lock_guard lock(mutex_);
    statistics.add("registrations", counts_.registrations);
    statistics.add("failed_registrations", counts_.failures);
    statistics.add("declined_registrations", counts_.declined);
    statistics.add("cache_hits", counts_.hits);
    statistics.add("cache_evictions", counts_.evictions);
    statistics.add("cache_invalidations", counts_.invalidations);
    statistics.add("mapping_scans", counts_.scans);
    statistics.add("cached_bytes", cached_bytes_);
    statistics.add("pool_bytes", bounce_buffers_ * kCopyLimit);
    statistics.add("near_bytes", counts_.near_bytes);
    statistics.add("far_bytes", counts_.far_bytes);
}

RegistrationCache::Entry* RegistrationCache::find(PageRange pages, Access access) const noexcept {
    const auto after = index_.upper_bound({access, pages.start});
    if (after == index_.begin()) return nullptr;
    Entry* entry = std::prev(after)->second;
    return entry->access == access && entry->pages.contains(pages) ? entry : nullptr;
}

// Only the pages asked for are pinned, and never merged with a neighbouring entry. The kernel reports a
// discard before it happens, so pages that the caller is not using could be pinned after the report and then
// lost unnoticed.
RegistrationCache::Lease RegistrationCache::register_on_miss(PageRange pages, Access access, bool may_cache,
                                                             IfUncached choice) {
    const Uncancellable uncancellable;
    // Watching comes first, or an unmap just after the pin would go unreported.
    const Watch watching = may_cache ? watch(pages) : Watch::unsure;
    if (watching == Watch::refused && choice == IfUncached::decline) {
        ++counts_.declined;
        return {};
    }
    Registration registration = pin_for_application(pages.data(), pages.size(), access);
    if (!registration) return {};
    Lease lease(*new Entry{{}, *this, pages, access, {}, std::move(registration)});
    if (watching == Watch::watched) insert(*lease.entry_);
    return lease;
}

Watch RegistrationCache::watch(PageRange pages) {
    if (limits_.count == 0 || pages.size() > limits_.bytes) return Watch::refused;
    if (!monitor_) {
        monitor_ = UnmapMonitor::instance();
        if (!monitor_) return Watch::refused;
        unmaps_seen_ = monitor_->position();
    }
    return monitor_->watch(pages, counts_.scans);
}

bool RegistrationCache::make_room(size_t bytes) noexcept {
    while (index_.size() >= limits_.count || cached_bytes_ + bytes > limits_.bytes) {
        if (!evict(0)) return false;
    }
    return true;
}

void RegistrationCache::insert(Entry& entry) {
    const Index::key_type key{entry.access, entry.pages.start};
    for (auto next = index_.lower_bound(key); next != index_.end();) {
        Entry& other = *next++->second;
        if (other.access != entry.access || !entry.pages.contains(other.pages)) break;
        forget(other);
    }
    if (!make_room(entry.pages.size())) return;
    assert(!index_.contains(key));
    index_.emplace(key, &entry);
    entry.cached = true;
    cached_bytes_ += entry.pages.size();
}

void RegistrationCache::invalidate(PageRange lost, Access access) noexcept {
    for (const auto after = index_.lower_bound({access, lost.end}); after != index_.begin();) {
        Entry& entry = *std::prev(after)->second;
        if (entry.access != access || entry.pages.end <= lost.start) break;
        forget(entry);
        ++counts_.invalidations;
    }
}

void RegistrationCache::forget(Entry& entry) noexcept {
    assert(entry.cached && cached_bytes_ >= entry.pages.size());
    index_.erase({entry.access, entry.pages.start});
    entry.cached = false;
    cached_bytes_ -= entry.pages.size();
    if (entry.users == 0) delete &entry;
}

void RegistrationCache::release(Entry& entry) noexcept {
    const std::lock_guard lock(mutex_);
    assert(entry.users > 0 && !entry.linked());
    if (--entry.users > 0) return;
    if (entry.cached) {
        idle_.push_back(entry);
    } else if (entry.own_memory.data()) {
        spare_.push_front(entry);
    } else {
        delete &entry;
    }
}

Registration RegistrationCache::pin_for_application(void* start, size_t size, Access access,
                                                    Iova iova) noexcept {
    Registration registration = pin(start, size, access, iova);
    if (registration) {
        const size_t far = placement_.far_bytes(start, size);
        ++counts_.registrations;
        counts_.far_bytes += far;
        counts_.near_bytes += size - far;
    } else {
        ++counts_.failures;
        if (is_shortage(registration.error()) && !std::exchange(warned_, true)) {
            warn_of_pin_failure("copying data that could move directly", registration.error(), size);
        }
    }
    return registration;
}

} // namespace ibx
