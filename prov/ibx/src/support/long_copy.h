#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>

namespace ibx {

// For a long copy the C library uses `rep movsb`, which some processors run at a tenth of its speed or less
// if the destination lies a few bytes further into its page than the source. A frame's header often makes it
// so. Short copies use vectors instead.
inline void copy_long(std::byte* to, const std::byte* from, size_t size) {
    constexpr size_t kPage = 4096, kFewBytes = 128, kShortCopy = 2048;
    const size_t ahead = (reinterpret_cast<uintptr_t>(to) - reinterpret_cast<uintptr_t>(from)) % kPage;
    const size_t step = ahead > 0 && ahead < kFewBytes ? kShortCopy : size;
    for (size_t done = 0; done < size; done += step)
        std::memcpy(to + done, from + done, std::min(step, size - done));
}

} // namespace ibx
