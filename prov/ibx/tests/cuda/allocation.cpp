#include "cuda/allocation.h"

#include <sys/mman.h>

namespace ibx::cuda::model {
namespace {

constexpr size_t kSmallAlignment = 512;
constexpr size_t kLargestSmall = kBlockBytes / 2;
// Processes tend to get the same device addresses, as they do on a real GPU.
constexpr uintptr_t kPreferredAddress = 0x7e00'0000'0000;

template <typename T>
using ByStart = std::map<Pointer, std::shared_ptr<T>>;

Range device_addresses;
unsigned long long last_buffer_id = 0;

ByStart<Block>& blocks() { return lasting<ByStart<Block>>(); }

Pointer round_up(Pointer number, size_t unit) { return (number + unit - 1) / unit * unit; }

bool reserve_device_addresses() {
    if (device_addresses.size > 0) return true;
    void* start = mmap(reinterpret_cast<void*>(kPreferredAddress), kDeviceAddressBytes, PROT_NONE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (start == MAP_FAILED) return false;
    device_addresses = {reinterpret_cast<Pointer>(start), kDeviceAddressBytes};
    return true;
}

template <typename T>
std::shared_ptr<T> containing(const ByStart<T>& ranges, Pointer address) {
    const auto after = ranges.upper_bound(address);
    if (after == ranges.begin() || !std::prev(after)->second->covers(address, 1)) return nullptr;
    return std::prev(after)->second;
}

template <typename T>
Pointer first_gap(const ByStart<T>& taken, const Range& within, size_t size, size_t alignment) {
    Pointer start = round_up(within.start, alignment);
    for (auto next = taken.lower_bound(within.start); next != taken.end() && next->first < start + size;
         ++next) {
        start = std::max(start, round_up(next->second->end(), alignment));
        if (start >= within.end()) return 0;
    }
    return within.covers(start, size) ? start : 0;
}

Pointer place_on_device(const Range& wanted) {
    if (wanted.size > kLargestSmall) return take_block({wanted});
    for (const auto& [start, block] : blocks()) {
        const bool suits = block->shared && block->kind == wanted.kind && block->device == wanted.device &&
                           block->context == wanted.context;
        if (!suits) continue;
        if (const Pointer gap = first_gap(every_allocation(), *block, wanted.size, kSmallAlignment))
            return gap;
    }
    return take_block({wanted, true});
}

} // namespace

ByStart<Allocation>& every_allocation() { return lasting<ByStart<Allocation>>(); }
std::shared_ptr<Allocation> allocation_at(Pointer address) { return containing(every_allocation(), address); }
const Block* block_at(Pointer address) { return containing(blocks(), address).get(); }
bool is_device_address(Pointer address) { return device_addresses.covers(address, 1); }
unsigned long long newest_buffer_id() { return last_buffer_id; }

Allocations allocations_covering(Pointer start, size_t size) {
    const auto first = allocation_at(start);
    if (!first) return {};
    if (first->covers(start, size)) return {first};
    if (first->kind != Kind::vmm || !block_at(start)->covers(start, size)) return {};
    Allocations found{first};
    while (found.back()->end() < start + size) {
        found.push_back(allocation_at(found.back()->end()));
        if (!found.back()) return {};
    }
    return found;
}

Pointer take_block(Block wanted, size_t alignment) {
    if (wanted.size > kDeviceAddressBytes || !reserve_device_addresses()) return 0;
    if (wanted.kind != Kind::vmm) wanted.size = round_up(wanted.size, kBlockBytes);
    wanted.start = first_gap(blocks(), device_addresses, wanted.size, alignment);
    if (wanted.start != 0) blocks()[wanted.start] = std::make_shared<Block>(wanted);
    return wanted.start;
}

void release_block(Pointer start) { blocks().erase(start); }

void add_allocation(Allocation allocation) {
    allocation.id = ++last_buffer_id;
    if (allocation.kind == Kind::pinned_host) live().pinned_bytes += allocation.size;
    if (allocation.kind == Kind::imported) ++live().ipc_mappings;
    const Pointer start = allocation.start;
    every_allocation()[start] = std::make_shared<Allocation>(std::move(allocation));
}

void release_allocation(Pointer start) {
    const auto node = every_allocation().extract(start);
    if (!node) return;
    const Allocation& allocation = *node.mapped();
    if (allocation.kind == Kind::pinned_host) live().pinned_bytes -= allocation.size;
    if (allocation.kind == Kind::imported) --live().ipc_mappings;
    if (allocation.kind == Kind::plain) allocation.storage->withdraw();
    const Block* block = block_at(start);
    if (!block || block->kind == Kind::vmm) return;
    const auto neighbour = every_allocation().lower_bound(block->start);
    if (neighbour == every_allocation().end() || neighbour->first >= block->end())
        release_block(block->start);
}

void release_allocations_of(const ContextObject& context) {
    std::vector<Pointer> starts;
    for (const auto& [start, allocation] : every_allocation()) {
        if (allocation->context == &context) starts.push_back(start);
    }
    for (const Pointer start : starts) release_allocation(start);
}

Result allocate(Pointer* pointer, size_t size, Kind kind, ContextObject& context) {
    if (!pointer || size == 0) return error::kInvalidValue;
    if (size > kDeviceAddressBytes / 2) return error::kOutOfMemory;
    const bool on_host = kind == Kind::managed || kind == Kind::pinned_host;
    Allocation made{{0, size, kind, context.device, kind == Kind::pool ? nullptr : &context}};
    made.storage = on_host ? Storage::on_host(size) : Storage::on_device(size);
    if (!made.storage) return error::kOutOfMemory;
    made.start = on_host ? reinterpret_cast<Pointer>(made.storage->bytes()) : place_on_device(made);
    if (made.start == 0) return error::kOutOfMemory;
    made.sync_memops = kind == Kind::managed;
    *pointer = made.start;
    add_allocation(std::move(made));
    return kSuccess;
}

} // namespace ibx::cuda::model
