#pragma once

#include <rdma/fabric.h>

#include <cstring>

#include "wire/format.h"
#include "wire/limits.h"

// Reading and writing the parts of a frame. Nothing that is read is trusted.
namespace ibx {

constexpr size_t kMaxShortInject = sizeof ShortFrame::bytes - sizeof(wire::Envelope);

// Between the flags of libfabric and those of a frame.
constexpr uint64_t data_flag(uint8_t frame_flags) {
    return frame_flags & wire::kHasData ? FI_REMOTE_CQ_DATA : 0;
}
constexpr uint8_t frame_data_flag(uint64_t flags) { return flags & FI_REMOTE_CQ_DATA ? wire::kHasData : 0; }

// Throws the Failure that closes the peer's connection.
[[noreturn, gnu::cold]] void violation(const char* what);

// Copies each part out before it is checked, since a peer can change a frame in shared memory.
class FrameReader {
public:
    explicit FrameReader(Bytes frame) : rest_(frame) {}

    template <typename Part>
    [[gnu::always_inline]] Part take() {
        Part part;
        std::memcpy(&part, take_bytes(sizeof part).data(), sizeof part);
        return part;
    }

    [[gnu::always_inline]] Bytes take_bytes(size_t size) {
        if (size > rest_.size()) [[unlikely]]
            violation("a frame is too short");
        const Bytes taken = rest_.first(size);
        rest_ = rest_.subspan(size);
        return taken;
    }

    Bytes rest() const { return rest_; }

private:
    Bytes rest_;
};

class FrameWriter {
public:
    explicit FrameWriter(std::byte* frame) : next_(frame) {}

    void put(const auto& part) { std::memcpy(skip(sizeof part), &part, sizeof part); }
    void put_bytes(Bytes bytes) {
        if (!bytes.empty()) std::memcpy(skip(bytes.size()), bytes.data(), bytes.size());
    }
    std::byte* skip(size_t size) { return std::exchange(next_, next_ + size); }

private:
    std::byte* next_;
};

// The FI_E… code and the text for a status that is not ok.
int error_of(wire::Status status);
const char* describe(wire::Status status);
wire::Status read_status(const wire::Header& header);

} // namespace ibx
