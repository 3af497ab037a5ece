#include "memory/regions.h"

#include <rdma/fabric.h>

#include <algorithm>
#include <bit>

#include "support/failure.h"

namespace ibx {
namespace {

constexpr uint64_t kRemoteRights = FI_REMOTE_READ | FI_REMOTE_WRITE;

Access access_if(bool wanted, Access access) { return wanted ? access : Access::none; }

bool covers(uint64_t start, uint64_t size, uint64_t part_start, uint64_t part_size) {
    return part_start >= start && part_size <= size && part_start - start <= size - part_size;
}

} // namespace

// A key that peers hand to the adapter allows exactly what the application asked for. Any other
// registration is named only in descriptors, and gets what rendezvous needs.
void Regions::pin(Region& region, const gpu::Range* on_gpu) const {
    const uint64_t rights = region.rights;
    // The adapter would honour a remote key on every connection of the domain, whatever that had proved. GPU
    // memory still needs a local one, for where only the adapter may copy it.
    const bool for_all_endpoints = region.auth_key == mode_.domain_key;
    if (!for_all_endpoints && !on_gpu) return;
    const bool exact = for_all_endpoints && mode_.one_sided && (rights & kRemoteRights);
    const uint64_t as_source = exact ? FI_REMOTE_READ : FI_REMOTE_READ | FI_SEND | FI_WRITE;
    const uint64_t as_sink = FI_REMOTE_WRITE | FI_RECV | FI_READ;
    const Access for_peers = access_if(rights & as_source, Access::remote_read) |
                             access_if(rights & (exact ? FI_REMOTE_WRITE : as_sink), Access::remote_write);
    region.registered_access =
        access_if(rights & as_sink, Access::local_write) | access_if(for_all_endpoints, for_peers);
    region.registrations.resize(caches_.size());
    if (on_gpu) {
        if (gpu_registrations_)
            region.registrations.front() =
                gpu_registrations_->register_region(*on_gpu, region.registered_access);
    } else {
        std::ranges::transform(caches_, region.registrations.begin(), [&](RegistrationCache* cache) {
            return cache->register_exactly(region.start, region.size, region.registered_access);
        });
    }
    if (const Registration& first = region.registrations.front(); exact && first)
        region.key = kHasAdapterKey | (region.key & ~uint64_t{UINT32_MAX}) | first.keys().remote;
}

Region& Regions::add(void* start, size_t size, uint64_t rights, uint64_t requested_key,
                     const AuthKey& auth_key, const gpu::Range* on_gpu) {
    const bool keyed = mode_.provider_keys || (rights & kRemoteRights);
    if (keyed && !mode_.provider_keys) {
        if (requested_key == FI_KEY_NOTAVAIL)
            fail(FI_EKEYREJECTED, "FI_KEY_NOTAVAIL cannot be a region's key");
        if (by_key_.contains(requested_key))
            fail(FI_ENOKEY, "key ", requested_key, " is in use; choose another");
    }
    Region& region = pool_.take();
    try {
        if (region.index >= kMostRegions)
            fail(FI_ENOSPC, "a domain holds at most ", kMostRegions, " regions");
        region.start = static_cast<std::byte*>(start);
        region.size = size;
        region.base = mode_.virtual_addresses ? reinterpret_cast<uintptr_t>(start) : 0;
        region.rights = rights;
        region.is_known = region.was_lent = region.was_read_whole = false;
        region.asked_in_vain = 0;
        region.serial = ++last_serial_;
        region.place = place_of(on_gpu);
        region.holders = 1;
        region.buffer_id = region.place == Place::gpu ? on_gpu->allocation->id : 0;
        region.auth_key = auth_key ? auth_key : mode_.domain_key;
        region.key = mode_.provider_keys ? uint64_t{region.generation & 0x7ff} << 52 |
                                               uint64_t{region.index} << 32 | region.generation
                                         : requested_key;
        const bool pages_stay = mode_.pinned || (on_gpu && on_gpu->dmabuf >= 0);
        if (!caches_.empty() && pages_stay && size > 0) pin(region, on_gpu);
        if (region.place == Place::dmabuf &&
            (region.registrations.empty() || !region.registrations.front())) {
            fail(FI_EOPNOTSUPP,
                 "neither an adapter nor the CUDA driver can reach the dmabuf; check its "
                 "descriptor and range, and give its CUDA address as base_addr");
        }
        if (keyed) by_key_.emplace(region.key, &region);
    } catch (...) {
        remove(region);
        throw;
    }
    return region;
}

void Regions::remove(Region& region) {
    if (find(region.key) == &region) by_key_.erase(region.key);
    end_loan(region);
    region.registrations.clear();
    region.write_counters.clear();
    pool_.give_back(region);
}

// The adapter would honour a loan on every connection of the domain, whatever that had proved.
std::optional<Loan::Terms> Regions::lend(Region& region, const RegistrationCache& device) const noexcept try {
    if (region.auth_key || region.size == 0 || region.is_of_device() || !(region.rights & kRemoteRights) ||
        &device != caches_.front())
        return std::nullopt;
    const std::lock_guard lock(lending_);
    if (!region.loan) {
        if (region.size > loan_limit_.value_or(SIZE_MAX) - lent_bytes_) return std::nullopt;
        // A try may look at every page, so they grow ever rarer.
        if (!std::has_single_bit(++region.asked_in_vain)) return std::nullopt;
        const Access access =
            access_if(region.rights & FI_REMOTE_READ, Access::remote_read) |
            access_if(region.rights & FI_REMOTE_WRITE, Access::local_write | Access::remote_write);
        auto loan = std::make_unique<Loan>(region.start, region.size, access, mode_.pinned);
        if ((!loan_limit_ && !loan->charge()) || !loan->terms(*caches_.front())) return std::nullopt;
        region.loan = std::move(loan);
        lent_bytes_ += region.size;
        region.asked_in_vain = 0;
        region.was_lent = has_lent_ = true;
    }
    return region.loan->terms(*caches_.front());
} catch (const std::bad_alloc&) {
    return std::nullopt;
}

void Regions::end_loan(Region& region) noexcept {
    if (region.loan) lent_bytes_ -= region.size;
    region.loan.reset();
}

Region* Regions::find(uint64_t key) const {
    const auto found = by_key_.find(key);
    return found == by_key_.end() ? nullptr : found->second;
}

Verdict Regions::resolve(std::span<const Target> targets, uint64_t rights, const AuthKey& auth_key,
                         Buffer& memory) const {
    for (const Target& target : targets) {
        const Region* region = find(target.key);
        if (!region || !region->auth_key.admits(auth_key)) return Verdict::bad_key;
        if ((region->rights & rights) != rights) return Verdict::no_right;
        if (target.length == 0) continue;
        if (!covers(region->base, region->size, target.address, target.length)) return Verdict::out_of_bounds;
        const uintptr_t start = reinterpret_cast<uintptr_t>(region->start) + (target.address - region->base);
        memory.append(reinterpret_cast<void*>(start), target.length, region->descriptor());
        if (region->place != Place::host) [[unlikely]]
            mark_if_on_gpu(memory, memory.parts().back(), region);
    }
    return Verdict::allowed;
}

const Region* Regions::named_by(const Buffer::Part& part) const {
    const Region* region = find_by_descriptor(part.descriptor);
    const auto address = [](const std::byte* pointer) { return reinterpret_cast<uintptr_t>(pointer); };
    return region && covers(address(region->start), region->size, address(part.start), part.size) ? region
                                                                                                  : nullptr;
}

std::optional<AdapterKeys> Regions::keys_for(const Buffer::Part& part, Access access,
                                             const RegistrationCache& device) const {
    const Region* region = named_by(part);
    if (!region || region->registrations.empty() || !allows(region->registered_access, access))
        return std::nullopt;
    const Registration& registration =
        region->registrations[std::ranges::find(caches_, &device) - caches_.begin()];
    if (!registration) return std::nullopt;
    // On iWARP a READ's sink needs remote write, which the link adds only where no peer has the key.
    const Access registered = region->registered_access;
    if (access == Access::local_write && registered != access && !allows(registered, Access::remote_write))
        return std::nullopt;
    return registration.keys();
}

} // namespace ibx
