#include "memory/gpu/registrations.h"

#include <cstring>

#include "memory/memlock.h"
#include "support/failure.h"
#include "support/log.h"
#include "support/runtime.h"
#include "support/threads/cancellation.h"

namespace ibx::gpu {
namespace {

// Programs send from many places in one allocation, and registering is slow. All of a large one might not fit
// the GPU's window on the bus, though.
constexpr size_t kGrain = 32 << 20;
constexpr unsigned kSweepsBeforeRetry = 10;
// For an application that never closes its regions. Further ones use the cache, and the target's software.
constexpr size_t kMostOfRegions = 16384;
// How many allocations that are still there may be looked at. Freed ones then never pile up.
constexpr size_t kLooksPerRegistration = 2;
constexpr size_t kLooksPerSweep = 1024;

constexpr char kGpuDirectRemedy[] =
    "use NVIDIA's open kernel modules on Linux 5.12 or later, or load nvidia_peermem; ibx_info shows more";

} // namespace

RegistrationCache::Lease Registrations::acquire(const std::byte* start, size_t size, Access access) noexcept
    try {
    const std::optional<Allocation> allocation = find(start);
    if (!allocation || !allocation->is_plain || !allocation->contains(start, size)) return {};
    const size_t offset = start - allocation->start;
    const size_t first = align_down(offset, kGrain);
    const size_t end = std::min(align_up(offset + size, kGrain), allocation->size);
    const Range range{allocation->start + first, end - first, allocation};

    const std::lock_guard lock(mutex_);
    const Key key{allocation->id, access, range.start, range.size};
    if (const auto known = entries_.find(key); known != entries_.end()) {
        known->second.last_use = ++uses_;
        return known->second.lease.share();
    }
    prepare(*allocation);
    drop_freed(kLooksPerRegistration);
    RegistrationCache::Lease lease = cache_.adopt(register_exactly(range, access));
    if (most_entries_ == 0) return lease;
    if (entries_.size() == most_entries_)
        std::erase_if(entries_,
                      [&](auto& entry) { return uses_ - entry.second.last_use >= most_entries_ / 2; });
    watched_[allocation->id] = range.start;
    return entries_.emplace(key, Entry{std::move(lease), ++uses_}).first->second.lease.share();
} catch (const std::exception&) {
    return {};
}

Registration Registrations::register_region(const Range& range, Access access) noexcept try {
    const std::lock_guard lock(mutex_);
    drop_freed(kLooksPerRegistration);
    if (range.dmabuf < 0 && of_regions_.size() >= kMostOfRegions && !avoids_driver_calls_) return {};
    Registration registration = register_exactly(range, access);
    // A range that was rounded to pages may begin in a neighbour, whose end says nothing about the rest.
    if (!registration || !range.allocation || !range.allocation->contains(range.start, range.size) ||
        avoids_driver_calls_)
        return registration;
    const AdapterKeys keys = registration.keys();
    const uint64_t id = range.allocation->id;
    auto held = std::make_unique<OfRegion>(OfRegion{std::move(registration), id});
    watched_[id] = range.start;
    of_regions_.emplace(id, held.get());
    return {*this, Pin{held.release(), keys}};
} catch (const std::bad_alloc&) {
    return {};
}

void Registrations::unpin(void* of_region) noexcept {
    const std::unique_ptr<OfRegion> held(static_cast<OfRegion*>(of_region));
    const std::lock_guard lock(mutex_);
    of_regions_.erase({held->id, held.get()});
}

Registration Registrations::register_exactly(Range range, Access access) noexcept {
    const Uncancellable uncancellable;
    range.may_use_streams = !avoids_driver_calls_;
    UniqueFd exported;
    if (range.dmabuf < 0) {
        if (range.allocation->is_managed || !gpus()[range.allocation->gpu].has_rdma) return {};
        const PageRange pages = PageRange::around(range.start, range.size);
        exported = export_dmabuf(*range.allocation, pages);
        range.dmabuf = exported.get();
        range.offset = reinterpret_cast<uintptr_t>(range.start) - pages.start;
    }
    return register_or_warn(range, access);
}

Registration Registrations::register_or_warn(const Range& range, Access access) noexcept {
    const std::lock_guard lock(mutex_);
    Registration registration = direct.pin(range, access);
    const auto is_registered = [](const auto& entry) { return bool(entry.second.lease); };
    if (!registration && is_shortage(registration.error()) && std::erase_if(entries_, is_registered) > 0)
        registration = direct.pin(range, access);
    if (!registration && !std::exchange(has_warned_, true)) {
        log::warning("the adapter cannot register GPU memory, which is staged through the host instead: ",
                     std::strerror(registration.error()), "; ", kGpuDirectRemedy);
    }
    return registration;
}

void Registrations::sweep() noexcept {
    const std::unique_lock lock(mutex_, std::try_to_lock);
    if (!lock) return;
    for (auto next = entries_.begin(); next != entries_.end();) {
        Entry& entry = next->second;
        next = entry.lease || ++entry.sweeps < kSweepsBeforeRetry ? std::next(next) : entries_.erase(next);
    }
    drop_freed(kLooksPerSweep);
}

// With the lock. It goes on where it last stopped.
void Registrations::drop_freed(size_t most_in_vain) noexcept {
    for (size_t left = watched_.size(); left > 0 && most_in_vain > 0; --left) {
        auto next = watched_.upper_bound(last_looked_at_);
        if (next == watched_.end()) next = watched_.begin();
        const uint64_t id = last_looked_at_ = next->first;
        const auto first_entry = entries_.lower_bound({id, Access::none, nullptr, 0});
        const auto end_of_entries = entries_.lower_bound({id + 1, Access::none, nullptr, 0});
        const auto first_region = of_regions_.lower_bound({id, nullptr});
        const auto end_of_regions = of_regions_.lower_bound({id + 1, nullptr});
        if (first_entry != end_of_entries || (first_region != end_of_regions && !avoids_driver_calls_)) {
            if (is_still_there(next->second, id)) {
                --most_in_vain;
                continue;
            }
            entries_.erase(first_entry, end_of_entries);
            for (auto each = first_region; each != end_of_regions; ++each) each->second->registration = {};
            of_regions_.erase(first_region, end_of_regions);
        }
        watched_.erase(next);
    }
}

// Only once, since freeing the trial's memory waits for the application's kernels.
void Registrations::try_out() {
    if (has_passed_trial_) return;
    const TrialMemory memory;
    const Allocation allocation = require(memory.data());
    const Registration registration =
        register_exactly({memory.data(), TrialMemory::kBytes, allocation}, Access::local_write);
    if (!registration) fail(FI_EOPNOTSUPP, "the adapter cannot register GPU memory; ", kGpuDirectRemedy);
    const uint64_t written = random_bits();
    uint64_t seen = 0;
    direct.store(memory.data(), std::as_bytes(std::span(&written, 1)), registration.keys().local);
    copy(&seen, memory.data(), sizeof seen, allocation);
    if (seen != written)
        fail(FI_EOPNOTSUPP,
             "the adapter's writes do not reach the GPU; turn off ACS and the IOMMU between them");
    has_passed_trial_ = true;
}

} // namespace ibx::gpu
