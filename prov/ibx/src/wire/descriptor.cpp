#include "wire/descriptor.h"

namespace ibx {
namespace {

void add_length(uint64_t& total, uint64_t length) {
    if (length > kMaxMessageSize - total) violation("lengths add up to more than the largest message");
    total += length;
}

// The allocation's size is only the peer's word, so the driver's bounds are checked too before any copy.
gpu::Export read_export(FrameReader& frame, uint64_t length) {
    static_assert(sizeof(gpu::Export) == 104);
    const auto place = frame.take<gpu::Export>();
    if (place.start + place.size < place.start || place.offset > place.size ||
        length > place.size - place.offset)
        violation("a range of GPU memory lies outside its allocation");
    if (!frame.rest().empty()) violation("a range of GPU memory has bytes after it");
    return place;
}

} // namespace

RemoteBuffer RemoteBuffer::read(FrameReader frame) {
    const auto opening = frame.take<wire::RemoteBuffer>();
    if (opening.cookie == wire::Cookie::none) violation("a transfer has no cookie");
    if (opening.length > kMaxMessageSize) violation("a transfer is longer than the largest message");
    RemoteBuffer buffer;
    buffer.cookie = opening.cookie;
    buffer.length = opening.length;
    buffer.fragment_count = 0;

    uint64_t total = 0;
    while (!frame.rest().empty()) {
        const auto descriptor = frame.take<wire::Descriptor>();
        if (descriptor.fragment_count == wire::Descriptor::kGpuExport && buffer.fragment_count == 0) {
            buffer.on_gpu = read_export(frame, buffer.length);
            break;
        }
        if (descriptor.fragment_count == 0) violation("a descriptor has no fragments");
        if (descriptor.fragment_count > kMaxFragments - buffer.fragment_count) {
            violation("a descriptor has too many fragments");
        }
        for (unsigned i = 0; i < descriptor.fragment_count; ++i) {
            const auto [address, length] = frame.take<wire::Extent>();
            if (length == 0 || address + length < address) violation("a fragment is empty or wraps around");
            add_length(total, length);
            buffer.fragments[buffer.fragment_count++] = {address, length, descriptor.key, descriptor.serial};
        }
    }
    if (total != 0 && total != buffer.length) violation("fragments do not add up to their transfer's length");
    return buffer;
}

PackedRemoteBuffer::PackedRemoteBuffer(wire::Cookie cookie, uint64_t length,
                                       std::span<const Fragment> fragments) {
    FrameWriter writer(storage_);
    writer.put(wire::RemoteBuffer{cookie, length});
    for (auto next = fragments.begin(); next != fragments.end();) {
        const uint32_t key = next->key;
        const auto last =
            std::find_if(next, fragments.end(), [key](const Fragment& f) { return f.key != key; });
        writer.put(wire::Descriptor{key, static_cast<uint8_t>(last - next), next->serial});
        for (; next != last; ++next) writer.put(wire::Extent{next->address, next->length});
    }
    end_ = writer.skip(0);
}

PackedRemoteBuffer::PackedRemoteBuffer(wire::Cookie cookie, uint64_t length, const gpu::Export& on_gpu) {
    static_assert(sizeof(wire::RemoteBuffer) + sizeof(wire::Descriptor) + sizeof on_gpu <= sizeof storage_);
    FrameWriter writer(storage_);
    writer.put(wire::RemoteBuffer{cookie, length});
    writer.put(wire::Descriptor{.fragment_count = wire::Descriptor::kGpuExport});
    writer.put(on_gpu);
    end_ = writer.skip(0);
}

Targets Targets::read(FrameReader& frame, size_t count) {
    if (count > kMaxIov) violation("a request has too many targets");
    Targets targets;
    targets.count = count;
    targets.length = 0;
    for (Target& target : std::span(targets.items, count)) {
        target = frame.take<Target>();
        add_length(targets.length, target.length);
    }
    return targets;
}

} // namespace ibx
