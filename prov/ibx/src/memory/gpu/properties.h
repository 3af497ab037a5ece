#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

// What the driver says of a GPU, and of memory on one.
namespace ibx::gpu {

struct Properties {
    std::string name;
    std::string pci_address;
    bool has_rdma;    // an adapter may reach its memory
    bool has_dmabuf;  // with no peer-memory module
    bool needs_flush; // or else its kernels see what an adapter has written
    bool driver_can_flush;
};

struct Allocation {
    bool contains(const void* first, size_t length) const {
        const size_t offset = reinterpret_cast<uintptr_t>(first) - reinterpret_cast<uintptr_t>(start);
        return offset <= size && length <= size - offset;
    }

    std::byte* start;
    size_t size;
    uint64_t id; // addresses are used again, but this is not
    int gpu;
    bool is_managed;
    bool is_plain; // not managed, pooled or virtually mapped, so the same pages lie there until it is freed
    void* context; // null if it belongs to none
};

} // namespace ibx::gpu
