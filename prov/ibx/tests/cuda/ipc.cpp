// Device memory that one process exports and another maps.
#include <bit>
#include <string_view>

#include "cuda/allocation.h"

namespace ibx::cuda {

using namespace model;

namespace {

// What a handle holds.
struct Export {
    uint64_t sum() const {
        return std::hash<std::string_view>()(
            {reinterpret_cast<const char*>(this), offsetof(Export, checksum)});
    }

    FilePlace place;
    Pointer start;
    int64_t device;
    uint64_t unused;
    uint64_t checksum;
};

// A mapping on the same device of the same addresses of the same process.
Allocation* mapping_in_the_way(const Export& wanted, Device device) {
    for (const auto& [start, mapping] : every_allocation()) {
        if (mapping->kind != Kind::imported || mapping->context->device != device) continue;
        const bool overlaps = mapping->exporters_start < wanted.start + wanted.place.size &&
                              wanted.start < mapping->exporters_start + mapping->size;
        if (overlaps && mapping->storage->place().inode == wanted.place.inode) return mapping.get();
    }
    return nullptr;
}

Result map_export(Pointer* pointer, const Export& wanted, ContextObject& context) {
    Allocation mapping{{0, wanted.place.size, Kind::imported, Device(wanted.device), &context}};
    mapping.storage = Storage::import(wanted.place);
    if (!mapping.storage) return error::kInvalidHandle;
    const size_t offset = wanted.start % kBlockBytes;
    const Pointer block = take_block({{0, offset + mapping.size, Kind::imported}});
    if (block == 0) return error::kMapFailed;
    mapping.start = *pointer = block + offset;
    mapping.exporters_start = wanted.start;
    mapping.opens = 1;
    add_allocation(std::move(mapping));
    ++counters().ipc_opens;
    return kSuccess;
}

} // namespace

// A pointer into an allocation gives the handle of its start.
Result cuIpcGetMemHandle(IpcHandle* handle, Pointer pointer) {
    return serve_in_context(__func__, [&](ContextObject&) {
        const auto allocation = allocation_at(pointer);
        if (!allocation || allocation->kind != Kind::plain) return error::kInvalidValue;
        if (!settings().ipc) return error::kNotSupported;
        allocation->storage->offer();
        Export made{allocation->storage->place(), allocation->start, allocation->device};
        made.checksum = made.sum();
        return give(handle, std::bit_cast<IpcHandle>(made));
    });
}

Result cuIpcOpenMemHandle_v2(Pointer* pointer, IpcHandle handle, unsigned flags) {
    return serve_in_context(__func__, [&](ContextObject& context) {
        const auto wanted = std::bit_cast<Export>(handle);
        if (!pointer || flags != kIpcEnablePeerAccess || wanted.checksum != wanted.sum())
            return error::kInvalidValue;
        if (wanted.place.is_own()) return error::kInvalidContext;
        if (!settings().ipc || !settings().ipc_open) return error::kMapFailed;
        if (wanted.device != context.device && !settings().peer_access) return error::kPeerAccessUnsupported;
        Allocation* earlier = mapping_in_the_way(wanted, context.device);
        if (!earlier) return map_export(pointer, wanted, context);
        if (earlier->context != &context || earlier->storage->place().offset != wanted.place.offset)
            return error::kAlreadyMapped;
        ++earlier->opens;
        return give(pointer, earlier->start);
    });
}

Result cuIpcCloseMemHandle(Pointer pointer) {
    return serve_in_context(__func__, [&](const ContextObject& context) {
        const auto mapping = allocation_at(pointer);
        if (!mapping || mapping->kind != Kind::imported || mapping->start != pointer)
            return error::kInvalidValue;
        if (mapping->context != &context) return error::kInvalidContext;
        if (--mapping->opens == 0) release_allocation(pointer);
        return kSuccess;
    });
}

} // namespace ibx::cuda
