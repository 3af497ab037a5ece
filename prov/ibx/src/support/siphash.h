#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

namespace ibx {

using SipKey = std::array<uint64_t, 2>;

// SipHash-2-4, the keyed hash of Aumasson and Bernstein. The provider links no cryptographic library,
// since its version would have to agree with the application's.
uint64_t siphash(const SipKey& key, std::span<const std::byte> message) noexcept;

} // namespace ibx
