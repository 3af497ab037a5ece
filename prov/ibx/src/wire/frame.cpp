#include "wire/frame.h"

#include <algorithm>

#include "support/failure.h"

namespace ibx {
namespace {

void add_length(uint64_t& total, uint64_t length) {
    if (length > kMaxMessageSize - total) violation("lengths add up to more than the largest message");
    total += length;
}

} // namespace

void violation(const char* what) { fail(EPROTO, "protocol violation: ", what); }

Exposure Exposure::read(FrameReader frame) {
    const auto opening = frame.take<wire::Exposure>();
    if (opening.cookie == wire::Cookie::none) violation("a transfer has no cookie");
    if (opening.length > kMaxMessageSize) violation("a transfer is longer than the largest message");
    Exposure exposure;
    exposure.cookie = opening.cookie;
    exposure.length = opening.length;
    exposure.fragment_count = 0;

    uint64_t total = 0;
    while (!frame.rest().empty()) {
        const auto descriptor = frame.take<wire::Descriptor>();
        if (descriptor.fragment_count == 0) violation("a descriptor has no fragments");
        if (descriptor.fragment_count > kMaxFragments - exposure.fragment_count) {
            violation("a descriptor has too many fragments");
        }
        if (descriptor.rail != 0) violation("a descriptor names a second rail");
        for (unsigned i = 0; i < descriptor.fragment_count; ++i) {
            const auto [address, length] = frame.take<wire::Extent>();
            if (length == 0 || address + length < address) violation("a fragment is empty or wraps around");
            add_length(total, length);
            exposure.fragments[exposure.fragment_count++] = {address, length, descriptor.key};
        }
    }
    if (total != 0 && total != exposure.length)
        violation("fragments do not add up to their transfer's length");
    return exposure;
}

EncodedExposure::EncodedExposure(wire::Cookie cookie, uint64_t length, std::span<const Fragment> fragments) {
    FrameWriter writer(storage_);
    writer.put(wire::Exposure{cookie, length});
    for (auto next = fragments.begin(); next != fragments.end();) {
        const uint32_t key = next->key;
        const auto last =
            std::find_if(next, fragments.end(), [key](const Fragment& f) { return f.key != key; });
        writer.put(wire::Descriptor{key, static_cast<uint16_t>(last - next)});
        for (; next != last; ++next) writer.put(wire::Extent{next->address, next->length});
    }
    end_ = writer.skip(0);
}

Targets Targets::read(FrameReader& frame, size_t count) {
    if (count > kMaxIov) violation("a request has too many targets");
    Targets targets;
    targets.count = count;
    targets.length = 0;
    for (wire::Target& target : std::span(targets.items, count)) {
        target = frame.take<wire::Target>();
        add_length(targets.length, target.length);
    }
    return targets;
}

int error_of(wire::Status status) {
    using enum wire::Status;
    return status == cancelled ? FI_ECANCELED : status == failed ? FI_EREMOTEIO : FI_EACCES;
}

const char* describe(wire::Status status) {
    switch (status) {
        case wire::Status::bad_key:
            return "the target has no open region with that key, or none for this authorization key";
        case wire::Status::out_of_bounds:
            return "the range lies outside the target's region";
        case wire::Status::no_right:
            return "the target's region does not allow that access";
        case wire::Status::cancelled:
            return "the send was cancelled";
        default:
            return "the peer could not move the data";
    }
}

wire::Status read_status(const wire::Header& header) {
    if (header.detail > uint16_t(wire::Status::failed)) violation("a status is unknown");
    return wire::Status(header.detail);
}

} // namespace ibx
