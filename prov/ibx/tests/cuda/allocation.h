// Which memory lies at which address. Device addresses come from a range that the CPU cannot touch, and the
// lowest free one is always taken, so a freed address comes back at once.
#pragma once

#include <map>

#include "cuda/context.h"
#include "cuda/storage.h"

namespace ibx::cuda::model {

constexpr size_t kBlockBytes = 2 << 20;
constexpr size_t kDeviceAddressBytes = size_t{32} << 30;

enum class Kind { plain, pool, vmm, imported, managed, pinned_host };

struct Range {
    Pointer start = 0;
    size_t size = 0;
    Kind kind = Kind::plain;
    Device device = 0;
    Context context = nullptr; // pool and VMM memory have none

    Pointer end() const { return start + size; }
    bool covers(Pointer first, size_t bytes) const {
        return first >= start && first - start <= size && bytes <= end() - first;
    }
};

// Device addresses that are taken together: by small allocations that share them, by one large one, or by a
// reservation for VMM.
struct Block : Range {
    bool shared = false;
};

struct Allocation : Range {
    std::shared_ptr<Storage> storage;
    unsigned long long id = 0;
    bool sync_memops = false;
    bool accessible = true; // VMM memory is not, until cuMemSetAccess
    bool rdma_capable = false;
    // Of an imported one.
    Pointer exporters_start = 0;
    unsigned opens = 0;

    std::byte* bytes_at(Pointer address) const { return storage->bytes() + (address - start); }
};

using Allocations = std::vector<std::shared_ptr<Allocation>>;

std::map<Pointer, std::shared_ptr<Allocation>>& every_allocation();
// The one that contains the address, or null.
std::shared_ptr<Allocation> allocation_at(Pointer address);
const Block* block_at(Pointer address);
// Whether the address is in the range that device memory comes from, allocated or not.
bool is_device_address(Pointer address);
// One allocation, or VMM mappings that follow each other in one reservation. None if they do not cover it.
Allocations allocations_covering(Pointer start, size_t size);
unsigned long long newest_buffer_id();

// Takes device addresses for `wanted.size` bytes, and gives the first, or 0.
Pointer take_block(Block wanted, size_t alignment = kBlockBytes);
void release_block(Pointer start);
// Gives the allocation its buffer id.
void add_allocation(Allocation allocation);
void release_allocation(Pointer start);
void release_allocations_of(const ContextObject& context);

// Makes memory of any kind but VMM and imported.
Result allocate(Pointer* pointer, size_t size, Kind kind, ContextObject& context);

} // namespace ibx::cuda::model
