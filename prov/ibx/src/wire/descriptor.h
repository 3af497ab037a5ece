#pragma once

#include "memory/gpu/ipc.h"
#include "wire/frame.h"

// The parts of a frame that name memory: remote buffer descriptors, and the targets of RMA and atomics.
namespace ibx {

// One side's memory in a rendezvous, as an RTS or a CTS describes it.
struct RemoteBuffer {
    wire::Cookie cookie; // of that side's operation
    uint64_t length;
    size_t fragment_count; // 0 when the data must go by frames
    Fragment fragments[kMaxFragments];
    std::optional<gpu::Export> on_gpu; // in place of fragments

    static RemoteBuffer read(FrameReader frame);
    std::span<const Fragment> span() const { return {fragments, fragment_count}; }
};

// The same as it goes on the wire. Neighbouring fragments with one key share a descriptor.
class PackedRemoteBuffer {
public:
    PackedRemoteBuffer(wire::Cookie cookie, uint64_t length, std::span<const Fragment> fragments);
    PackedRemoteBuffer(wire::Cookie cookie, uint64_t length, const gpu::Export& on_gpu);
    static PackedRemoteBuffer of(const RemoteBuffer& buffer) {
        if (buffer.on_gpu) return {buffer.cookie, buffer.length, *buffer.on_gpu};
        return {buffer.cookie, buffer.length, buffer.span()};
    }
    PackedRemoteBuffer(const PackedRemoteBuffer&) = delete;
    Bytes bytes() const { return {storage_, end_}; }

private:
    std::byte storage_[sizeof(wire::RemoteBuffer) +
                       kMaxFragments * (sizeof(wire::Descriptor) + sizeof(wire::Extent))];
    const std::byte* end_;
};

struct Targets {
    size_t count;
    uint64_t length; // of all together
    Target items[kMaxIov];

    static Targets read(FrameReader& frame, size_t count);
    std::span<const Target> span() const { return {items, count}; }
};

} // namespace ibx
