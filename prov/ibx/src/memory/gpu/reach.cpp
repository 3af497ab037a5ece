#include "memory/gpu/reach.h"

#include "support/failure.h"
#include "support/log.h"

namespace ibx::gpu {

void Reach::load(const Buffer& from, std::byte* to) {
    for (const Buffer::Part& part : from.parts()) {
        if (!from.is_on_gpu(part)) {
            copy_payload(to, part.start, part.size);
        } else if (copies_by_driver(part)) {
            copy(to, part.start, part.size, ready_for_driver(part));
        } else {
            RegistrationCache::Lease lease;
            const uint32_t key = ready_for_adapter(part, Access::none, lease);
            regions_.gpu_registrations()->direct.load({to, part.size}, part.start, key);
            counts.loopback_bytes += part.size;
        }
        if (from.is_on_gpu(part)) counts.staged_bytes += part.size;
        to += part.size;
    }
}

void Reach::store(const Buffer& to, const std::byte* from) {
    for (const Buffer::Part& part : to.parts()) {
        if (!to.is_on_gpu(part)) {
            copy_payload(part.start, from, part.size);
        } else if (copies_by_driver(part)) {
            copy(part.start, from, part.size, ready_for_driver(part));
        } else {
            RegistrationCache::Lease lease;
            const uint32_t key = ready_for_adapter(part, Access::local_write, lease);
            regions_.gpu_registrations()->direct.store(part.start, {from, part.size}, key);
            counts.loopback_bytes += part.size;
        }
        if (to.is_on_gpu(part)) counts.staged_bytes += part.size;
        from += part.size;
    }
}

std::unique_ptr<Pipeline> Reach::open_pipeline(const Buffer& buffer) {
    if (!buffer.is_on_gpu(buffer.front()) || !copies_by_driver(buffer.front())) return nullptr;
    return Pipeline::open(ready_for_driver(buffer.front()));
}

std::optional<Export> Reach::share(const Buffer& source) noexcept try {
    if (!is_for_ipc(source)) return std::nullopt;
    await_peers_writes(source.front());
    return export_range(source.front().start, source.size());
} catch (const std::exception&) {
    return std::nullopt; // staging meets the same failure, and reports it
}

std::unique_ptr<Copy> Reach::start_copy(const Buffer& sink, const Export& source, size_t size) {
    if (!is_for_ipc(sink)) return nullptr;
    await_peers_writes(sink.front());
    return Copy::start(sink.front().start, source, size);
}

std::optional<AdapterKeys> Reach::keys_for(const Buffer::Part& part, Access access,
                                           const RegistrationCache& device,
                                           RegistrationCache::Lease& lease) noexcept {
    Registrations* const registrations = regions_.gpu_registrations();
    if (!registrations || policy.p2p == FI_HMEM_P2P_DISABLED || !registrations->is_of(device))
        return std::nullopt;
    if (const auto keys = live_region_of(part) ? regions_.keys_for(part, access, device) : std::nullopt)
        return keys;
    if (is_for_driver(part)) lease = registrations->acquire(part.start, part.size, access);
    return lease ? std::optional(lease.keys()) : std::nullopt;
}

void Reach::flush(const Buffer::Part& part, uint32_t key) {
    const Region* region = regions_.device_region_of(part);
    const bool is_known = !region || region->place == Place::gpu;
    if (is_known && std::ranges::none_of(gpus(), &Properties::needs_flush)) return;
    try {
        const std::optional<Allocation> allocation = is_for_driver(part) ? find(part.start) : std::nullopt;
        if (allocation && gpus()[allocation->gpu].driver_can_flush) return gpu::flush(*allocation);
    } catch (const Failure& failure) { // a peer's write has no operation here that could fail instead
        log::info("the adapter flushes GPU memory in the driver's place: ", failure.what());
    }
    regions_.gpu_registrations()->direct.flush(part.start, key);
}

void Reach::flush(const Region& region) {
    if (!regions_.has_adapter_key(region) || region.registrations.empty()) return;
    flush({region.start, region.size, region.descriptor()}, region.registrations.front().keys().local);
}

bool Reach::is_for_driver(const Buffer::Part& part) const {
    const Region* region = regions_.device_region_of(part);
    return policy.may_call_driver && (!region || region->place == Place::gpu);
}

bool Reach::is_for_ipc(const Buffer& buffer) const {
    return buffer.on_gpu() && buffer.parts().size() == 1 && is_for_driver(buffer.front()) &&
           policy.p2p != FI_HMEM_P2P_DISABLED;
}

bool Reach::copies_by_driver(const Buffer::Part& part) const {
    return is_for_driver(part) && policy.p2p != FI_HMEM_P2P_REQUIRED;
}

// A descriptor may outlive its buffer, whose address another has now.
const Region* Reach::live_region_of(const Buffer::Part& part) const {
    const Region* region = regions_.device_region_of(part);
    const bool is_stale = region && is_for_driver(part) && !is_still_there(region->start, region->buffer_id);
    return is_stale ? nullptr : region;
}

// Gives the part's local key.
uint32_t Reach::ready_for_adapter(const Buffer::Part& part, Access access, RegistrationCache::Lease& lease) {
    await_peers_writes(part);
    const Region* region = live_region_of(part);
    if (region && !region->registrations.empty() && region->registrations.front() &&
        allows(region->registered_access, access))
        return region->registrations.front().keys().local;
    if (is_for_driver(part)) lease = regions_.gpu_registrations()->acquire(part.start, part.size, access);
    if (lease) return lease.keys().local;
    fail(FI_EIO,
         "only the adapter may reach this endpoint's GPU memory, and it has no registration of the "
         "buffer that allows the access; pass the descriptor of one, and use no managed memory");
}

Allocation Reach::ready_for_driver(const Buffer::Part& part) {
    await_peers_writes(part);
    return require(part.start);
}

// A copy by the driver, or by one rail, must not pass what peers have written to a region over any rail.
void Reach::await_peers_writes(const Buffer::Part& part) {
    const Region* region = regions_.device_region_of(part);
    if (region && regions_.has_adapter_key(*region) && live_region_of(part)) flush(*region);
}

} // namespace ibx::gpu
