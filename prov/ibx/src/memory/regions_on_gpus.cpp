// What Regions does for GPU memory: telling it from host memory, and keeping registrations within bounds for
// an application that never closes them.

#include <rdma/fabric.h>

#include "memory/regions.h"
#include "support/failure.h"
#include "support/log.h"

namespace ibx {
namespace {

// Beyond this many regions, those that look like a message's get only a descriptor.
constexpr size_t kMostRegionsForMessages = 1 << 17;

} // namespace

void Regions::add_gpu_direct(gpu::Direct& direct) {
    if (mode_.has_gpus && caches_.size() == 1 && !gpu::is_p2p_disabled())
        gpu_registrations_ = std::make_unique<gpu::Registrations>(direct, *caches_.front());
}

// MPICH registers the buffer of every message, with remote rights and key 0, and closes none before its end.
bool Regions::is_per_message(uint64_t rights, uint64_t requested_key, const AuthKey& auth_key) const {
    return mode_.gpus_need_descriptors && requested_key == 0 &&
           rights == (FI_REMOTE_READ | FI_REMOTE_WRITE) && !auth_key;
}

uint64_t Regions::spare_key() {
    while (find(--last_spare_key_)) continue;
    return last_spare_key_;
}

Region* Regions::add_on_gpu(const gpu::Range& range, uint64_t rights, uint64_t requested_key,
                            const AuthKey& auth_key) {
    if (!range.allocation) return &add(range.start, range.size, rights, requested_key, auth_key, &range);
    if (!gpu_registrations_ || !gpu_registrations_->avoids_driver_calls()) gpu::prepare(*range.allocation);

    const bool per_message = range.dmabuf < 0 && is_per_message(rights, requested_key, auth_key);
    // Only in a plain allocation does the id say that the same pages still lie under all of the range.
    const bool may_share =
        per_message && range.allocation->is_plain && range.allocation->contains(range.start, range.size);
    const Likeness likeness{range.start, range.size, range.allocation->id};
    if (per_message && (mode_.provider_keys || find(0))) {
        if (const auto twin = may_share ? shared_.find(likeness) : shared_.end(); twin != shared_.end()) {
            ++twin->second->holders;
            return twin->second;
        }
        if (count_on_gpus_ >= kMostRegionsForMessages) {
            if (!std::exchange(has_warned_, true))
                log::warning(count_on_gpus_,
                             " regions of GPU memory are open, so further ones that ask for key 0 "
                             "get only a descriptor; close some, or ask for another key");
            return nullptr;
        }
        requested_key = spare_key();
    }
    Region& region = add(range.start, range.size, rights, requested_key, auth_key, &range);
    try {
        if (may_share) shared_.emplace(likeness, &region);
    } catch (...) {
        remove(region);
        throw;
    }
    ++count_on_gpus_;
    return &region;
}

bool Regions::let_go(Region& region) noexcept {
    if (--region.holders > 0) return false;
    stop_sharing(region);
    --count_on_gpus_;
    return true;
}

void Regions::stop_sharing(const Region& region) noexcept {
    const auto entry = shared_.find({region.start, region.size, region.buffer_id});
    if (entry != shared_.end() && entry->second == &region) shared_.erase(entry);
}

// MPICH's keys for host memory start at 0 too, and it does not ask which key those have got.
void Regions::move_off_key_0() {
    Region* region = mode_.provider_keys ? nullptr : find(0);
    if (!region || region->place != Place::gpu || region->is_known ||
        !is_per_message(region->rights, 0,
                        region->auth_key == mode_.domain_key ? AuthKey() : region->auth_key))
        return;
    const uint64_t key = spare_key();
    by_key_.emplace(key, region);
    by_key_.erase(0);
    region->key = key;
}

void Regions::locate(Buffer& buffer) const noexcept {
    for (const Buffer::Part& part : buffer.parts()) {
        if (part.size == 0 || (mode_.gpus_need_descriptors && !part.descriptor)) continue;
        mark_if_on_gpu(buffer, part, named_by(part));
    }
}

void Regions::mark_if_on_gpu(Buffer& buffer, const Buffer::Part& part, const Region* region) noexcept {
    const bool is_known = region && region->place != Place::anywhere;
    if (is_known ? region->is_of_device() : bool(gpu::find(part.start))) buffer.mark_on_gpu(part);
}

// MPICH registers the whole address space for a dynamic window, and then attaches memory of any kind.
Place Regions::place_of(const gpu::Range* on_gpu) const {
    if (on_gpu) return on_gpu->allocation ? Place::gpu : Place::dmabuf;
    return mode_.has_gpus && !mode_.pinned ? Place::anywhere : Place::host;
}

const Region* Regions::device_region_of(const Buffer::Part& part) const {
    const Region* region = named_by(part);
    return region && region->is_of_device() ? region : nullptr;
}

} // namespace ibx
