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
    RegistrationCache::Lease lease = cache_.adopt(register_exactly(range, access));
    if (most_entries_ == 0) return lease;
    if (entries_.size() == most_entries_)
        std::erase_if(entries_,
                      [&](auto& entry) { return uses_ - entry.second.last_use >= most_entries_ / 2; });
    return entries_.emplace(key, Entry{std::move(lease), ++uses_}).first->second.lease.share();
} catch (const std::bad_alloc&) {
    return {};
}

Registration Registrations::register_exactly(Range range, Access access) noexcept {
    const Uncancellable uncancellable;
    UniqueFd exported;
    if (range.dmabuf < 0) {
        if (range.allocation->is_managed || !gpus()[range.allocation->gpu].has_rdma) return {};
        const PageRange pages = PageRange::around(range.start, range.size);
        exported = export_dmabuf(*range.allocation, pages);
        range.dmabuf = exported.get();
        range.offset = reinterpret_cast<uintptr_t>(range.start) - pages.start;
    }
    return pin(range, access);
}

Registration Registrations::pin(const Range& range, Access access) noexcept {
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
        const auto& [id, access, start, size] = next->first;
        Entry& entry = next->second;
        const bool stays = entry.lease ? is_still_there(start, id) : ++entry.sweeps < kSweepsBeforeRetry;
        next = stays ? std::next(next) : entries_.erase(next);
    }
}

void Registrations::try_out() {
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
}

} // namespace ibx::gpu
