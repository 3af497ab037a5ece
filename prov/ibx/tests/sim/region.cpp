#include "sim/region.h"

#include <sys/mman.h>

#include <cstring>
#include <map>

#include "sim/device.h"
#include "sim/gpu_bus.h"

using namespace ibx::sim;
using ibx::cuda::model::Bus;
using ibx::cuda::model::Window;

namespace {

// Local and remote keys differ, so that using one for the other fails.
constexpr uint32_t kRemoteKeyBit = 1U << 31;

struct Region : ibv_mr {
    uint64_t iova = 0;
    unsigned access = 0;
    std::optional<PinnedPages> pinned;
    std::unique_ptr<Window> window; // on device memory, which no memlock limit counts
};

std::map<uint32_t, Region*>& regions() { return immortal<std::map<uint32_t, Region*>>(); }

std::span<std::byte> pages_of(void* address, size_t size) {
    const uintptr_t page_mask = getpagesize() - 1;
    const auto first = reinterpret_cast<uintptr_t>(address);
    const uintptr_t start = first & ~page_mask;
    return {reinterpret_cast<std::byte*>(start), ((first + size + page_mask) & ~page_mask) - start};
}

bool fault_in(std::span<std::byte> pages, bool for_writing) {
    // Even a read-only registration gets private pages where it can, and not the shared page of zeros.
    if (madvise(pages.data(), pages.size(), MADV_POPULATE_WRITE) == 0) return true;
    return !for_writing && madvise(pages.data(), pages.size(), MADV_POPULATE_READ) == 0;
}

bool add_extent(Extents& extents, const ibv_pd* domain, const ibv_sge& range, unsigned access) {
    if (range.length == 0) return true;
    const auto found = regions().find(range.lkey);
    if (found == regions().end()) return false;
    const Region& region = *found->second;
    const uint64_t offset = range.addr - region.iova;
    if (region.pd != domain || (region.access & access) != access) return false;
    if (offset > region.length || range.length > region.length - offset) return false;
    void* start = region.window ? reinterpret_cast<void*>(region.window->start()) : region.addr;
    extents.push_back({static_cast<std::byte*>(start) + offset, range.length,
                       region.pinned ? &*region.pinned : nullptr, region.window.get()});
    return true;
}

void read(const Extent& source, std::byte* destination, size_t size) {
    if (source.window)
        return source.window->read(reinterpret_cast<uintptr_t>(source.start), destination, size);
    if (source.pinned) return source.pinned->read(source.start, destination, size);
    std::memmove(destination, source.start, size);
}

// Pinned pages can only be written through the mapping, so look afterwards whether the bytes reached them.
bool write_to_pinned(const Extent& source, const Extent& destination, size_t size) {
    if (!fault_in(pages_of(destination.start, size), true)) return false;
    std::vector<std::byte> written(size);
    std::vector<std::byte> seen(size);
    read(source, written.data(), size);
    std::memcpy(destination.start, written.data(), size);
    read(destination, seen.data(), size);
    return seen == written;
}

void transfer(const Extent& source, const Extent& destination, size_t size) {
    if (destination.window) {
        std::vector<std::byte> bytes(size);
        read(source, bytes.data(), size);
        destination.window->write(reinterpret_cast<uintptr_t>(destination.start), bytes.data(), size);
    } else if (!destination.pinned) {
        read(source, destination.start, size);
    } else if (!write_to_pinned(source, destination, size)) {
        violation("stale-registration", "a write went to pages that were unmapped, moved or discarded");
    }
}

int registration_error(std::string_view call, const ibv_pd* domain, size_t size, unsigned access) {
    if (const int error = creation_error(call, domain->context)) return error;
    if (!(access & IBV_ACCESS_LOCAL_WRITE) &&
        (access & (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC))) {
        violation("access-rights", "remote write access needs local write access");
        return EINVAL;
    }
    const bool relaxed = access & IBV_ACCESS_RELAXED_ORDERING;
    return size == 0 || (relaxed && world().config.quirks.refuses_relaxed_ordering) ? EINVAL : 0;
}

Region* add_region(ibv_pd* domain, void* address, size_t size, uint64_t iova, unsigned access,
                   std::unique_ptr<Window> window = nullptr) {
    const uint32_t key = next_number();
    auto* region =
        new Region{{domain->context, domain, address, size, key, key, key | kRemoteKeyBit}, iova, access};
    region->window = std::move(window);
    regions()[key] = region;
    ++users_of(domain);
    ++world().live.regions;
    ++world().counters.registrations;
    world().counters.relaxed_registrations += (access & IBV_ACCESS_RELAXED_ORDERING) != 0;
    return region;
}

} // namespace

namespace ibx::sim {

std::optional<Extents> local_extents(const ibv_pd* domain, std::span<const ibv_sge> entries,
                                     unsigned access) {
    Extents extents;
    for (const ibv_sge& entry : entries) {
        if (!add_extent(extents, domain, entry, access)) return std::nullopt;
    }
    return extents;
}

std::optional<Extents> remote_extents(const ibv_pd* domain, const ibv_sge& range, unsigned access) {
    const ibv_sge local{range.addr, range.length, range.lkey ^ kRemoteKeyBit};
    return local_extents(domain, {&local, 1}, access);
}

size_t total_size(std::span<const ibv_sge> entries) {
    size_t size = 0;
    for (const ibv_sge& entry : entries) size += entry.length;
    return size;
}

std::vector<std::byte> gather(const Extents& source) {
    size_t size = 0;
    for (const Extent& extent : source) size += extent.size;
    std::vector<std::byte> bytes(size);
    copy(source, extents_of(bytes));
    return bytes;
}

void copy(Extents source, Extents destination) {
    auto from = source.begin();
    auto to = destination.begin();
    while (from != source.end() && to != destination.end()) {
        const size_t size = std::min(from->size, to->size);
        if (size > 0) transfer(*from, *to, size);
        from->start += size;
        to->start += size;
        if ((from->size -= size) == 0) ++from;
        if ((to->size -= size) == 0) ++to;
    }
}

} // namespace ibx::sim

ibv_pd* ibv_alloc_pd(ibv_context* context) {
    const Call call;
    if (const int error = creation_error(__func__, context)) return null_with(error);
    ++world().live.protection_domains;
    ++context_of(context).users;
    return new ProtectionDomain{{context, next_number()}};
}

int ibv_dealloc_pd(ibv_pd* domain) {
    const Call call;
    if (users_of(domain) > 0) {
        violation("destroy-order", "a protection domain still has regions or queues");
        return errno = EBUSY;
    }
    --world().live.protection_domains;
    --context_of(domain->context).users;
    delete static_cast<ProtectionDomain*>(domain);
    return 0;
}

ibv_mr* ibv_reg_mr_iova2(ibv_pd* domain, void* address, size_t size, uint64_t iova, unsigned access) {
    Bus* const bus = gpu_bus();
    const Call call;
    if (const int error = registration_error("ibv_reg_mr", domain, size, access)) return null_with(error);
    const auto pages = pages_of(address, size);
    LiveObjects& live = world().live;
    if (const auto start = reinterpret_cast<uintptr_t>(address); bus && bus->is_gpu_memory(start)) {
        auto window = bus->pin(adapter_of(domain->context).index, start, size);
        return window ? add_region(domain, address, size, iova, access, std::move(window)) : nullptr;
    }
    if (pages.size() > world().config.memlock_bytes - live.registered_bytes) return null_with(ENOMEM);
    if (!fault_in(pages, access & IBV_ACCESS_LOCAL_WRITE)) return null_with(EFAULT);

    Region* region = add_region(domain, address, size, iova, access);
    if (world().config.pin_pages) region->pinned.emplace(pages.data(), pages.size());
    live.registered_bytes += pages.size();
    return region;
}

// As in libibverbs, the region's address is the offset.
ibv_mr* ibv_reg_dmabuf_mr(ibv_pd* domain, uint64_t offset, size_t size, uint64_t iova, int fd, int access) {
    Bus* const bus = gpu_bus();
    const Call call;
    if (!bus) return null_with(EOPNOTSUPP);
    if (const int error = registration_error(__func__, domain, size, access)) return null_with(error);
    if ((offset ^ iova) % getpagesize() != 0) return null_with(EINVAL);
    auto window = bus->attach(adapter_of(domain->context).index, fd, offset, size);
    if (!window) return nullptr;
    return add_region(domain, reinterpret_cast<void*>(offset), size, iova, access, std::move(window));
}

// The parentheses keep the header's macro out.
ibv_mr*(ibv_reg_mr)(ibv_pd* domain, void* address, size_t size, int access) {
    return ibv_reg_mr_iova2(domain, address, size, reinterpret_cast<uintptr_t>(address), access);
}

int ibv_dereg_mr(ibv_mr* handle) {
    const Call call;
    auto* region = static_cast<Region*>(handle);
    regions().erase(region->lkey);
    --users_of(region->pd);
    --world().live.regions;
    if (!region->window) world().live.registered_bytes -= pages_of(region->addr, region->length).size();
    delete region;
    return 0;
}
