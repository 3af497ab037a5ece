#pragma once

#include <algorithm>
#include <cassert>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>

// The application's memory as an operation sees it. Only links and atomics touch it without what is here. The
// CPU must never touch a part that lies on a GPU; gpu::Reach does that.
namespace ibx {

constexpr size_t kMaxIov = 8;

// Small sizes avoid the call to memcpy.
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
    // Copies only the parts in use.
    Buffer& operator=(const Buffer& other) { // NOLINT(bugprone-unhandled-self-assignment): it is harmless
        size_ = other.size_;
        count_ = other.count_;
        gpu_parts_ = other.gpu_parts_;
        parts_[0] = other.parts_[0];
        for (size_t i = 1; i < count_; ++i) parts_[i] = other.parts_[i];
        return *this;
    }

    void clear() { assign(nullptr, 0); }
    void assign(const void* start, size_t size, void* descriptor = nullptr) {
        size_ = size;
        count_ = 1;
        gpu_parts_ = 0;
        parts_[0] = {static_cast<std::byte*>(const_cast<void*>(start)), size, descriptor};
    }
    void append(const void* start, size_t size, void* descriptor) {
        if (size_ == 0) return assign(start, size, descriptor);
        if (size == 0) return;
        assert(count_ < kMaxIov);
        parts_[count_++] = {static_cast<std::byte*>(const_cast<void*>(start)), size, descriptor};
        size_ += size;
    }

    size_t size() const { return size_; }
    const Part& front() const { return parts_[0]; }
    std::span<const Part> parts() const { return {parts_, count_}; } // only an empty buffer has an empty part

    bool on_gpu() const { return gpu_parts_ != 0; } // any part
    // These two take one of parts() itself, and no copy.
    bool is_on_gpu(const Part& part) const { return gpu_parts_ >> (&part - parts_) & 1; }
    void mark_on_gpu(const Part& part) { gpu_parts_ |= 1U << (&part - parts_); }

    // Appends some of a part of another buffer, wherever that lies.
    void append_from(const Buffer& other, const Part& part, size_t offset, size_t size) {
        append(part.start + offset, size, part.descriptor);
        if (size > 0 && other.is_on_gpu(part)) mark_on_gpu(parts().back());
    }
    // At most `size` bytes from `offset` on.
    Buffer slice(size_t offset, size_t size) const {
        Buffer range;
        for (const Part& part : parts()) {
            const size_t skipped = std::min(offset, part.size);
            offset -= skipped;
            if (range.size() < size)
                range.append_from(*this, part, skipped, std::min(part.size - skipped, size - range.size()));
        }
        return range;
    }

    // Whether front() holds so many bytes, so that a copy need not walk the parts.
    bool starts_with(size_t bytes) const {
        assert(!on_gpu());
        return bytes <= front().size;
    }

    // Calls visit(memory, bytes of the range before it, size) for each piece of a range, up to the buffer's
    // end.
    void for_each_piece(size_t offset, size_t size, auto visit) const {
        assert(!on_gpu());
        size_t done = 0;
        for (const Part& part : parts()) {
            if (offset >= part.size) {
                offset -= part.size;
                continue;
            }
            const size_t piece = std::min(part.size - offset, size - done);
            visit(part.start + offset, done, piece);
            done += piece;
            if (done == size) return;
            offset = 0;
        }
    }
    void store(size_t offset, std::span<const std::byte> bytes) const {
        for_each_piece(offset, bytes.size(), [&](std::byte* memory, size_t done, size_t piece) {
            copy_payload(memory, bytes.data() + done, piece);
        });
    }
    void load_all(std::byte* to) const {
        for_each_piece(0, size_, [&](const std::byte* memory, size_t done, size_t piece) {
            copy_payload(to + done, memory, piece);
        });
    }

private:
    size_t size_;
    uint8_t count_;
    uint8_t gpu_parts_; // a bit for each
    static_assert(kMaxIov <= 8);
    Part parts_[kMaxIov];
};

} // namespace ibx
