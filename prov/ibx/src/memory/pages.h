#pragma once

#include <unistd.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>

// Page sizes, alignment and ranges of whole pages.
namespace ibx {

inline size_t page_size() {
    static const size_t size = sysconf(_SC_PAGESIZE);
    return size;
}

// `unit` is a power of two.
constexpr uintptr_t align_down(uintptr_t value, size_t unit) { return value & ~(unit - 1); }
constexpr uintptr_t align_up(uintptr_t value, size_t unit) { return align_down(value + unit - 1, unit); }

// Whole pages, from `start` up to but not including `end`.
struct PageRange {
    uintptr_t start;
    uintptr_t end;

    static PageRange around(const void* first, size_t size) {
        const auto address = reinterpret_cast<uintptr_t>(first);
        return {align_down(address, page_size()), align_up(address + size, page_size())};
    }

    void* data() const { return reinterpret_cast<void*>(start); }
    size_t size() const { return end - start; }
    bool contains(PageRange other) const { return start <= other.start && other.end <= end; }
    bool overlaps(PageRange other) const { return start < other.end && other.start < end; }
    PageRange within(PageRange other) const {
        return {std::max(start, other.start), std::min(end, other.end)};
    }
    bool operator==(const PageRange&) const = default;
};

} // namespace ibx
