// Test data in which a byte that is misplaced, stale or from another message shows.
#pragma once

#include "harness/check.h"

#include <sys/uio.h>

#include <cstdint>
#include <span>
#include <vector>

namespace ibx::test {

using Bytes = std::vector<uint8_t>;
using View = std::span<const uint8_t>;
using Buffer = std::span<uint8_t>;

constexpr size_t kKiB = 1024;
constexpr size_t kMiB = 1024 * kKiB;
constexpr size_t kGiB = 1024 * kMiB;

// A shorter pattern is a prefix of a longer one with the same seed.
void fill(Buffer buffer, uint64_t seed);
Bytes pattern(size_t size, uint64_t seed);
bool has_pattern(View bytes, uint64_t seed);
void check_pattern(View bytes, uint64_t seed, Where where = {});

// The value of bytes that nothing should write to.
constexpr uint8_t kBlank = 0xA5;
Bytes blank(size_t size);
bool is_blank(View bytes);

// A message in uneven pieces, with blank gaps between them in one allocation.
class Scattered {
public:
    Scattered(size_t size, size_t pieces);
    Scattered(View contents, size_t pieces);
    Scattered(Scattered&&) = default;

    [[nodiscard]] const iovec* iov() const { return pieces_.data(); }
    [[nodiscard]] size_t count() const { return pieces_.size(); }
    [[nodiscard]] Buffer storage() { return storage_; }
    // The pieces joined. Fails if a gap was written to.
    [[nodiscard]] Bytes gather(Where where = {}) const;

private:
    Bytes storage_;
    std::vector<iovec> pieces_;
};

} // namespace ibx::test
