#include "transport/buffers.h"

#include <cstdlib>
#include <new>

namespace ibx::bench {
namespace {

constexpr size_t kWord = sizeof(uint64_t);

uint64_t pattern_word(uint64_t seed, size_t offset) {
    return ((seed << 1) + offset + 1) * 0x9e3779b97f4a7c15;
}

} // namespace

Buffers::Buffers(size_t max_size)
    : max_size_(max_size),
      stride_((max_size + kPage - 1) / kPage * kPage),
      memory_(static_cast<std::byte*>(std::aligned_alloc(kPage, kPage + 2 * stride_)), std::free) {
    if (!memory_) throw std::bad_alloc();
    new (memory_.get()) Words{.addend = 1};
}

void fill_pattern(Bytes bytes, uint64_t seed) {
    const size_t whole = bytes.size() / kWord * kWord;
    for (size_t offset = 0; offset < whole; offset += kWord) {
        const uint64_t word = pattern_word(seed, offset);
        std::memcpy(bytes.data() + offset, &word, kWord);
    }
    const uint64_t last = pattern_word(seed, whole);
    std::memcpy(bytes.data() + whole, &last, bytes.size() - whole);
}

bool holds_pattern(Bytes bytes, uint64_t seed) {
    const size_t whole = bytes.size() / kWord * kWord;
    for (size_t offset = 0; offset < whole; offset += kWord) {
        const uint64_t word = pattern_word(seed, offset);
        if (std::memcmp(bytes.data() + offset, &word, kWord) != 0) return false;
    }
    const uint64_t last = pattern_word(seed, whole);
    return std::memcmp(bytes.data() + whole, &last, bytes.size() - whole) == 0;
}

} // namespace ibx::bench
