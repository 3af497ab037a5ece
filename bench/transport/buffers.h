#pragma once

#include "transport/transport.h"

namespace ibx::bench {

// The memory of one side. Both sides lay it out alike, so an offset means the same to each.
class Buffers {
public:
    struct Words {
        alignas(64) uint64_t signal_out;
        alignas(64) uint64_t signal_in;
        alignas(64) uint64_t counter;
        alignas(64) uint64_t addend;
        uint64_t previous;
    };

    explicit Buffers(size_t max_size);

    size_t max_size() const { return max_size_; }
    Bytes all() const { return {memory_.get(), kPage + 2 * stride_}; }
    Words& words() const { return *reinterpret_cast<Words*>(memory_.get()); }
    Bytes source(size_t size) const { return all().subspan(kPage, size); }
    Bytes sink(size_t size) const { return all().subspan(kPage + stride_, size); }
    Bytes signal_out() const { return std::as_writable_bytes(std::span(&words().signal_out, 1)); }
    Bytes signal_in() const { return std::as_writable_bytes(std::span(&words().signal_in, 1)); }
    size_t offset_of(const void* place) const { return static_cast<const std::byte*>(place) - memory_.get(); }

private:
    static constexpr size_t kPage = 4096;

    size_t max_size_;
    size_t stride_;
    std::unique_ptr<std::byte, void (*)(void*)> memory_;
};

// A pattern differs with its seed and along its length, and never starts with a zero byte.
void fill_pattern(Bytes bytes, uint64_t seed);
bool holds_pattern(Bytes bytes, uint64_t seed);

} // namespace ibx::bench
