#include "memory/buffer.h"

#include <algorithm>

namespace ibx {
namespace {

// Calls visit(memory, bytes before it, size) for each piece of a range.
void walk(std::span<const Buffer::Part> parts, size_t offset, size_t size, auto visit) {
    size_t done = 0;
    for (const Buffer::Part& part : parts) {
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

} // namespace

Buffer& Buffer::operator=(const Buffer& other) {
    if (this == &other) return *this;
    size_ = other.size_;
    count_ = other.count_;
    parts_[0] = other.parts_[0];
    for (size_t i = 1; i < count_; ++i) parts_[i] = other.parts_[i];
    return *this;
}

void Buffer::append(const void* start, size_t size, void* descriptor) {
    if (size_ == 0) return assign(start, size, descriptor);
    if (size == 0) return;
    parts_[count_++] = {static_cast<std::byte*>(const_cast<void*>(start)), size, descriptor};
    size_ += size;
}

void Buffer::store(size_t offset, Bytes bytes) const {
    walk(parts(), offset, bytes.size(), [&](std::byte* memory, size_t done, size_t size) {
        copy_payload(memory, bytes.data() + done, size);
    });
}

void Buffer::load(size_t offset, std::byte* to, size_t size) const {
    walk(parts(), offset, size,
         [&](const std::byte* memory, size_t done, size_t piece) { copy_payload(to + done, memory, piece); });
}

void Buffer::load_into_frame(size_t offset, Connection& connection, std::byte* to, size_t size) const {
    walk(parts(), offset, size, [&](const std::byte* memory, size_t done, size_t piece) {
        fill_frame(connection, to + done, memory, piece);
    });
}

} // namespace ibx
