// Test data in which a byte that is misplaced, stale or from another message shows.
// These functions also take any part of a DeviceBuffer, which they reach by the driver.
#pragma once

#include "harness/check.h"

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

Bytes contents_of(View bytes);
void overwrite(Buffer buffer, View host_bytes);

// A shorter pattern is a prefix of a longer one with the same seed.
void fill(Buffer buffer, uint64_t seed);
Bytes pattern(size_t size, uint64_t seed);
bool has_pattern(View bytes, uint64_t seed);
void check_pattern(View bytes, uint64_t seed, Where where = {});

// The value of bytes that nothing should write to.
constexpr uint8_t kBlank = 0xA5;
Bytes blank(size_t size);
bool is_blank(View bytes);

} // namespace ibx::test
