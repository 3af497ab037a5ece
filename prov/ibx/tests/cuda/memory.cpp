// The calls that allocate and free memory, and that describe a pointer.
#include <algorithm>
#include <cstring>

#include "cuda/allocation.h"
#include "cuda/stream.h"

namespace ibx::cuda {

using namespace model;

namespace {

constexpr unsigned kAllHostMemoryFlags = 7;
constexpr unsigned kAttachHost = 2;

bool starts_one_of(Pointer pointer, std::initializer_list<Kind> kinds) {
    const auto allocation = allocation_at(pointer);
    return allocation && allocation->start == pointer && std::ranges::count(kinds, allocation->kind) > 0;
}

// A real driver may also wait for non-blocking streams here, but does not promise to.
Result free_one_of(Pointer pointer, std::initializer_list<Kind> kinds) {
    if (pointer == 0) return kSuccess;
    finish_default_streams();
    if (!starts_one_of(pointer, kinds)) return error::kInvalidValue;
    release_allocation(pointer);
    return kSuccess;
}

template <typename T>
Result store(void* place, T answer) {
    if (!place) return error::kInvalidValue;
    std::memcpy(place, &answer, sizeof(T)); // NOLINT(bugprone-sizeof-expression): T may be a handle
    return kSuccess;
}

// Memory that the driver does not know has null answers. A flag takes four bytes.
Result describe(PointerAttribute attribute, void* place, Pointer pointer) {
    static const Allocation& unknown = lasting<Allocation>();
    const auto found = allocation_at(pointer);
    const Allocation& memory = found ? *found : unknown;
    const Block* block = block_at(pointer);
    const Range& range = block && block->kind == Kind::vmm ? static_cast<const Range&>(*block) : memory;
    const unsigned type = memory.kind == Kind::pinned_host ? value::kMemoryTypeHost : kMemoryTypeDevice;
    switch (attribute) {
        case PointerAttribute::context:
            return store(place, memory.context);
        case PointerAttribute::memory_type:
            return store<unsigned>(place, found ? type : 0);
        case PointerAttribute::sync_memops:
            return store<unsigned>(place, memory.sync_memops);
        case PointerAttribute::buffer_id:
            return store(place, memory.id);
        case PointerAttribute::is_managed:
            return store<unsigned>(place, memory.kind == Kind::managed);
        case PointerAttribute::device_ordinal:
            return store<int>(place, found ? memory.device : value::kNoOrdinal);
        case PointerAttribute::has_ipc_handle:
            return store<unsigned>(place, found && memory.kind == Kind::plain);
        case PointerAttribute::range_start:
            return store(place, range.start);
        case PointerAttribute::range_size:
            return store(place, range.size);
        default:
            return error::kInvalidValue;
    }
}

// Some calls wait for copies that have seemed to end. Here they do not wait for a kernel that holds the
// stream.
void finish_blocking_copies() {
    if (scenario().hold != Hold::default_streams) finish_default_streams();
}

} // namespace

Result cuMemAlloc_v2(Pointer* pointer, size_t size) {
    return serve_in_context(
        __func__, [&](ContextObject& context) { return allocate(pointer, size, Kind::plain, context); });
}

Result cuMemAllocManaged(Pointer* pointer, size_t size, unsigned flags) {
    return serve_in_context(__func__, [&](ContextObject& context) {
        if (flags != value::kAttachGlobal && flags != kAttachHost) return error::kInvalidValue;
        return allocate(pointer, size, Kind::managed, context);
    });
}

Result cuMemFree_v2(Pointer pointer) {
    return serve_in_context(__func__, [&](ContextObject&) {
        return free_one_of(pointer, {Kind::plain, Kind::managed, Kind::pool});
    });
}

Result cuMemAllocAsync(Pointer* pointer, size_t size, Stream stream) {
    return serve_on_stream(__func__, stream,
                           [&](Queue& queue) { return allocate(pointer, size, Kind::pool, queue.context); });
}

Result cuMemFreeAsync(Pointer pointer, Stream stream) {
    return serve_on_stream(__func__, stream, [&](Queue& queue) {
        if (!starts_one_of(pointer, {Kind::plain, Kind::pool})) return error::kInvalidValue;
        if (queue.is_idle()) {
            release_allocation(pointer);
        } else {
            queue.add_step([pointer] { release_allocation(pointer); });
        }
        return kSuccess;
    });
}

Result cuMemHostAlloc(void** memory, size_t size, unsigned flags) {
    return serve_in_context(__func__, [&](ContextObject& context) {
        if (!memory || flags > kAllHostMemoryFlags) return error::kInvalidValue;
        finish_blocking_copies();
        Pointer start = 0;
        if (const Result refusal = allocate(&start, size, Kind::pinned_host, context)) return refusal;
        return give(memory, reinterpret_cast<void*>(start));
    });
}

Result cuMemFreeHost(void* memory) {
    return serve_in_context(__func__, [&](ContextObject&) {
        return free_one_of(reinterpret_cast<Pointer>(memory), {Kind::pinned_host});
    });
}

Result cuPointerGetAttributes(unsigned count, PointerAttribute* attributes, void** values, Pointer pointer) {
    return serve(__func__, [&] {
        if (count == 0 || !attributes || !values) return error::kInvalidValue;
        for (unsigned next = 0; next < count; ++next) {
            if (const Result refusal = describe(attributes[next], values[next], pointer)) return refusal;
        }
        return kSuccess;
    });
}

Result cuPointerSetAttribute(const void* flag, PointerAttribute attribute, Pointer pointer) {
    return serve(__func__, [&] {
        const auto allocation = allocation_at(pointer);
        if (!flag || attribute != PointerAttribute::sync_memops || !allocation) return error::kInvalidValue;
        if (allocation->kind == Kind::vmm) return error::kNotSupported;
        allocation->sync_memops = *static_cast<const unsigned*>(flag) != 0;
        if (allocation->sync_memops) finish_blocking_copies();
        return kSuccess;
    });
}

Result cuMemGetAddressRange_v2(Pointer* start, size_t* size, Pointer pointer) {
    return serve_in_context(__func__, [&](ContextObject&) {
        const auto allocation = allocation_at(pointer);
        if (!allocation) return error::kNotFound;
        if (start) *start = allocation->start;
        if (size) *size = allocation->size;
        return kSuccess;
    });
}

} // namespace ibx::cuda
