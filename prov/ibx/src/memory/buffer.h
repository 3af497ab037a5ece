#pragma once

#include <sys/uio.h>

#include <cstring>

#include "wire/limits.h"

namespace ibx {

// The one place where payload is copied. Small sizes avoid the call to memcpy.
[[gnu::always_inline]] inline void copy_payload(void* to, const void* from, size_t size) {
    auto* out = static_cast<std::byte*>(to);
    const auto* in = static_cast<const std::byte*>(from);
    if (size >= 8 && size <= 16) [[likely]] {
        std::memcpy(out, in, 8);
        std::memcpy(out + size - 8, in + size - 8, 8);
    } else if (size > 64) {
        std::memcpy(out, in, size);
    } else if (size > 32) {
        std::memcpy(out, in, 32);
        std::memcpy(out + size - 32, in + size - 32, 32);
    } else if (size > 16) {
        std::memcpy(out, in, 16);
        std::memcpy(out + size - 16, in + size - 16, 16);
    } else if (size >= 4) {
        std::memcpy(out, in, 4);
        std::memcpy(out + size - 4, in + size - 4, 4);
    } else if (size > 0) {
        out[0] = in[0];
        out[size / 2] = in[size / 2];
        out[size - 1] = in[size - 1];
    }
}

// The same into a reserved frame, where a long copy is the link's to make.
[[gnu::always_inline]] inline void fill_frame(Connection& connection, std::byte* to, const void* from,
                                              size_t size) {
    if (size < kLongFill) [[likely]]
        return copy_payload(to, from, size);
    connection.fill(to, static_cast<const std::byte*>(from), size);
}

// Local memory in up to kMaxIov parts, seen as one run of bytes.
class Buffer {
public:
    struct Part {
        std::byte* start;
        size_t size;
        void* descriptor; // the application's word for it; may be null or garbage
    };

    Buffer() { clear(); }
    Buffer(const void* start, size_t size, void* descriptor) { assign(start, size, descriptor); }
    Buffer(const Buffer& other) { *this = other; }
    Buffer& operator=(const Buffer& other);

    void clear() { assign(nullptr, 0); }
    void assign(const void* start, size_t size, void* descriptor = nullptr) {
        size_ = size;
        count_ = 1;
        parts_[0] = {static_cast<std::byte*>(const_cast<void*>(start)), size, descriptor};
    }
    void append(const void* start, size_t size, void* descriptor);

    size_t size() const { return size_; }
    const Part& front() const { return parts_[0]; }
    std::span<const Part> parts() const { return {parts_, count_}; } // only an empty buffer has an empty part

    // Bytes that fall past the end are dropped.
    void store(size_t offset, Bytes bytes) const;
    void load(size_t offset, std::byte* to, size_t size) const;
    void load_into_frame(size_t offset, Connection& connection, std::byte* to, size_t size) const;

private:
    size_t size_;
    size_t count_;
    Part parts_[kMaxIov];
};

} // namespace ibx
