// Buffers for the provider to fill and to read, which lie where the run wants them: see placement.h.
#pragma once

#include "harness/placement.h"

#include <sys/uio.h>

#include <memory>

namespace ibx::test {

// A test reaches its bytes only by the functions of pattern.h, which take any part of it.
class Payload {
public:
    Payload() = default;
    // A blank sink.
    explicit Payload(size_t size) : Payload(blank(size), Use::sink) {}
    Payload(size_t size, uint64_t seed, Use use = Use::source) : Payload(pattern(size, seed), use) {}
    Payload(Bytes contents, Use use);
    Payload(const Payload& other) : Payload(contents_of(other), other.use_) {}
    Payload(Payload&&) = default;
    Payload& operator=(Payload&&) = default;

    [[nodiscard]] uint8_t* data() { return on_gpu_ ? on_gpu_->data() : on_host_.data(); }
    [[nodiscard]] const uint8_t* data() const { return on_gpu_ ? on_gpu_->data() : on_host_.data(); }
    [[nodiscard]] size_t size() const { return on_gpu_ ? on_gpu_->size() : on_host_.size(); }
    // These make it convert to a View or a Buffer.
    [[nodiscard]] uint8_t* begin() { return data(); }
    [[nodiscard]] uint8_t* end() { return data() + size(); }
    [[nodiscard]] const uint8_t* begin() const { return data(); }
    [[nodiscard]] const uint8_t* end() const { return data() + size(); }

private:
    Use use_ = Use::sink;
    Bytes on_host_;
    std::unique_ptr<DeviceBuffer> on_gpu_;
};

// A message in uneven pieces, with blank gaps between them in one allocation.
class Scattered {
public:
    Scattered(size_t size, size_t pieces);
    Scattered(View contents, size_t pieces);
    Scattered(Scattered&&) = default;

    [[nodiscard]] const iovec* iov() const { return pieces_.data(); }
    [[nodiscard]] size_t count() const { return pieces_.size(); }
    [[nodiscard]] View storage() const { return storage_; }
    // The pieces joined. Fails if a gap was written to.
    [[nodiscard]] Bytes gather(Where where = {}) const;

private:
    Scattered(size_t size, size_t pieces, Use use);

    Payload storage_;
    std::vector<iovec> pieces_;
};

} // namespace ibx::test
