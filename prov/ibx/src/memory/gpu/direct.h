#pragma once

#include "memory/gpu/gpu.h"
#include "memory/registrar.h"

namespace ibx::gpu {

// GPU memory that is to be registered.
struct Range {
    std::byte* start;
    size_t size;
    std::optional<Allocation> allocation; // none for a dmabuf that the GPU's driver does not know
    int dmabuf = -1;                      // without one, only a peer-memory module can register it
    uint64_t offset = 0;                  // of `start` in the dmabuf
    bool may_use_streams = true;          // to check what the adapter reads against a copy by the driver
};

// GPUDirect RDMA: a device's adapters reach GPU memory themselves. The verbs link implements it, and any
// thread may use it.
class Direct {
public:
    virtual ~Direct() = default;

    // On every rail that proves able to read it. The first rail must be among them.
    virtual Registration pin(const Range& range, Access access) noexcept = 0;

    // These have an adapter do what the GPU's driver would, and wait for it. `key` is the local key of a
    // registration that covers the GPU's side. They throw Failure.
    virtual void load(std::span<std::byte> to, const std::byte* from, uint32_t key) = 0;
    virtual void store(std::byte* to, std::span<const std::byte> from, uint32_t key) = 0;
    virtual void flush(const std::byte* address, uint32_t key) = 0;
};

} // namespace ibx::gpu
