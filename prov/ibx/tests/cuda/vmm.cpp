// Virtual memory management: the application reserves addresses, and maps physical memory there.
#include <unistd.h>

#include <bit>
#include <span>

#include "cuda/allocation.h"
#include "cuda/stream.h"

namespace ibx::cuda {

using namespace model;

namespace {

// Each is what a mapping of it will be, but for its address.
std::map<PhysicalHandle, Allocation>& physical_memory() {
    return lasting<std::map<PhysicalHandle, Allocation>>();
}

PhysicalHandle last_physical_handle = 0;

Result check_properties(const PhysicalProperties* properties) {
    if (!properties || properties->type != value::kAllocationPinned ||
        properties->location.type != value::kLocationDevice)
        return error::kInvalidValue;
    return is_device(properties->location.device) ? kSuccess : error::kInvalidDevice;
}

bool is_unmapped(Pointer start, size_t size) {
    const auto next = every_allocation().lower_bound(start);
    return !allocation_at(start) && (next == every_allocation().end() || next->first >= start + size);
}

// The mappings that make up exactly this range, or none.
Allocations whole_mappings(Pointer start, size_t size) {
    Allocations found = allocations_covering(start, size);
    const bool exact = !found.empty() && found.front()->kind == Kind::vmm && found.front()->start == start &&
                       found.back()->end() == start + size;
    return exact ? found : Allocations{};
}

} // namespace

Result cuMemGetAllocationGranularity(size_t* granularity, const PhysicalProperties* properties,
                                     int /*option*/) {
    return serve(__func__, [&] {
        if (const Result refusal = check_properties(properties)) return refusal;
        return give(granularity, kBlockBytes);
    });
}

Result cuMemCreate(PhysicalHandle* handle, size_t size, const PhysicalProperties* properties,
                   unsigned long long flags) {
    return serve(__func__, [&] {
        if (const Result refusal = check_properties(properties)) return refusal;
        if (!handle || size == 0 || size % kBlockBytes != 0 || flags != 0) return error::kInvalidValue;
        if (properties->rdma_capable && !settings().rdma) return error::kInvalidDevice;
        Allocation made{{0, size, Kind::vmm, properties->location.device}};
        if (size <= kDeviceAddressBytes / 2) made.storage = Storage::on_device(size);
        if (!made.storage) return error::kOutOfMemory;
        made.accessible = false;
        made.rdma_capable = properties->rdma_capable != 0;
        physical_memory()[++last_physical_handle] = std::move(made);
        return give(handle, last_physical_handle);
    });
}

Result cuMemRelease(PhysicalHandle handle) {
    return serve(__func__,
                 [&] { return physical_memory().erase(handle) > 0 ? kSuccess : error::kInvalidValue; });
}

Result cuMemAddressReserve(Pointer* start, size_t size, size_t alignment, Pointer /*hint*/,
                           unsigned long long flags) {
    return serve(__func__, [&] {
        if (!start || size == 0 || size % getpagesize() != 0 || std::popcount(alignment) > 1 || flags != 0)
            return error::kInvalidValue;
        *start = take_block({{0, size, Kind::vmm}}, std::max(alignment, kBlockBytes));
        return *start != 0 ? kSuccess : error::kOutOfMemory;
    });
}

Result cuMemAddressFree(Pointer start, size_t size) {
    return serve(__func__, [&] {
        const Block* block = block_at(start);
        if (!block || block->kind != Kind::vmm || block->start != start || block->size != size ||
            !is_unmapped(start, size))
            return error::kInvalidValue;
        release_block(start);
        return kSuccess;
    });
}

Result cuMemMap(Pointer start, size_t size, size_t offset, PhysicalHandle handle, unsigned long long flags) {
    return serve(__func__, [&] {
        const Block* block = block_at(start);
        const auto physical = physical_memory().find(handle);
        if (!block || block->kind != Kind::vmm || !block->covers(start, size) || !is_unmapped(start, size) ||
            physical == physical_memory().end() || start % kBlockBytes != 0 || flags != 0)
            return error::kInvalidValue;
        if (offset != 0 || size != physical->second.size) return error::kNotSupported;
        Allocation mapping = physical->second;
        mapping.start = start;
        add_allocation(std::move(mapping));
        return kSuccess;
    });
}

Result cuMemUnmap(Pointer start, size_t size) {
    return serve(__func__, [&] {
        finish_default_streams();
        const Allocations mappings = whole_mappings(start, size);
        for (const auto& mapping : mappings) release_allocation(mapping->start);
        return mappings.empty() ? error::kInvalidValue : kSuccess;
    });
}

Result cuMemSetAccess(Pointer start, size_t size, const Access* accesses, size_t count) {
    return serve(__func__, [&] {
        const Allocations mappings = whole_mappings(start, size);
        if (mappings.empty() || !accesses || count == 0) return error::kInvalidValue;
        for (const Access& access : std::span(accesses, count)) {
            if (!is_device(access.location.device)) return error::kInvalidDevice;
            for (const auto& mapping : mappings) {
                if (mapping->device == access.location.device)
                    mapping->accessible = access.rights == value::kAccessReadWrite;
            }
        }
        return kSuccess;
    });
}

} // namespace ibx::cuda
