// What Regions does for GPU memory: telling it from host memory, and keeping registrations within bounds for
// an application that never closes them.

#include <rdma/fabric.h>

#include "memory/regions.h"
#include "support/failure.h"

namespace ibx {
namespace {

constexpr size_t kMostPinnedOnGpus = 16384;

} // namespace

void Regions::add_gpu_direct(gpu::Direct& direct) {
    if (mode_.has_gpus && caches_.size() == 1 && !gpu::is_p2p_disabled())
        gpu_registrations_ = std::make_unique<gpu::Registrations>(direct, *caches_.front());
}

// MPICH registers the buffer of every message, with remote rights and key 0, and closes none before its end.
Region* Regions::add_on_gpu(const gpu::Range& range, uint64_t rights, uint64_t requested_key,
                            const AuthKey& auth_key) {
    if (range.allocation) gpu::prepare(*range.allocation);
    if (range.dmabuf >= 0) return &add(range.start, range.size, rights, requested_key, auth_key, &range);
    const bool wants_key_0 =
        !mode_.provider_keys && requested_key == 0 && (rights & (FI_REMOTE_READ | FI_REMOTE_WRITE));
    if (wants_key_0 && mode_.gpus_need_descriptors && find(0)) return nullptr;

    const Likeness likeness{range.start, range.size, rights, range.allocation->id};
    const bool may_share = mode_.one_sided && !auth_key;
    if (const auto twin = may_share ? shared_.find(likeness) : shared_.end(); twin != shared_.end()) {
        ++twin->second->holders;
        return twin->second;
    }
    unpin_freed_regions();
    Region& region = add(range.start, range.size, rights, requested_key, auth_key, &range);
    try {
        if (!region.registrations.empty()) pinned_on_gpus_.push_back(region.descriptor());
        if (may_share) shared_.emplace(likeness, &region);
    } catch (...) {
        remove(region);
        throw;
    }
    return &region;
}

bool Regions::let_go(Region& region) noexcept {
    if (--region.holders > 0) return false;
    const auto entry = shared_.find({region.start, region.size, region.rights, region.buffer_id});
    if (entry != shared_.end() && entry->second == &region) shared_.erase(entry);
    return true;
}

Registration Regions::pin_on_gpu(const gpu::Range& range, Access access) const {
    if (!gpu_registrations_ || (range.dmabuf < 0 && pinned_on_gpus_.size() >= kMostPinnedOnGpus)) return {};
    return gpu_registrations_->register_exactly(range, access);
}

// A registration keeps its memory allocated. Two are looked at for each that is made, so few stay behind.
void Regions::unpin_freed_regions() {
    for (size_t left = std::min<size_t>(pinned_on_gpus_.size(), 2); left > 0 && !pinned_on_gpus_.empty();) {
        Region* region = find_by_descriptor(pinned_on_gpus_.front());
        if (region && region->registrations.front() &&
            gpu::is_still_there(region->start, region->buffer_id)) {
            pinned_on_gpus_.push_back(region->descriptor());
            --left;
        } else if (region) {
            region->registrations.clear();
        }
        pinned_on_gpus_.pop_front();
    }
}

void Regions::locate(Buffer& buffer) const noexcept {
    for (const Buffer::Part& part : buffer.parts()) {
        if (part.size == 0 || (mode_.gpus_need_descriptors && !part.descriptor)) continue;
        const Region* region = named_by(part);
        if (region ? region->place != Place::host : bool(gpu::find(part.start))) buffer.mark_on_gpu(part);
    }
}

} // namespace ibx
