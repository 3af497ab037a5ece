// The tagged RDMA descriptor, and the targets of RMA.

#include "input.h"
#include "wire/descriptor.h"

using namespace ibx;

namespace {

void check_remote_buffer(Bytes bytes) {
    const RemoteBuffer read = RemoteBuffer::read(FrameReader(bytes));
    fuzz::expect(read.fragment_count <= kMaxFragments && read.length <= kMaxMessageSize, "the limits hold");
    uint64_t total = 0;
    for (const Fragment& fragment : std::span(read.fragments, read.fragment_count)) {
        fuzz::expect(fragment.length > 0 && fragment.address + fragment.length > fragment.address,
                     "a fragment is sound");
        total += fragment.length;
    }
    fuzz::expect(read.fragment_count == 0 || total == read.length, "the fragments add up");

    const PackedRemoteBuffer encoded(read.cookie, read.length, {read.fragments, read.fragment_count});
    const RemoteBuffer again = RemoteBuffer::read(FrameReader(encoded.bytes()));
    const auto same = [](const Fragment& left, const Fragment& right) {
        return left.address == right.address && left.length == right.length && left.key == right.key;
    };
    fuzz::expect(std::equal(read.fragments, read.fragments + read.fragment_count, again.fragments,
                            again.fragments + again.fragment_count, same),
                 "an buffer survives being encoded");
}

void check_targets(fuzz::Input input) {
    const auto count = input.take<uint8_t>();
    FrameReader reader(input.rest());
    const Targets targets = Targets::read(reader, count);
    fuzz::expect(targets.count <= kMaxIov && targets.length <= kMaxMessageSize, "the limits hold");
}

} // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
    const fuzz::Input input(data, size);
    fuzz::parse_or_refuse([&] { check_remote_buffer(input.rest()); });
    fuzz::parse_or_refuse([&] { check_targets(input); });
    return 0;
}
