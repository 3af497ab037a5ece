#pragma once

#include <cstdint>
#include <optional>

#include "support/handles.h"

// Memory that an untrusted process can share but cannot take away.
namespace ibx::shm {

// The size of a bulk area in the largest segment that `ulimit -f` allows. Throws Failure if it allows none.
uint32_t largest_bulk_area();

// Throws Failure.
UniqueFd create_sealed(const char* name, size_t size);

// Nothing unless touching and closing the memory are safe whatever its sender does later. It never blocks.
std::optional<size_t> sealed_size(const UniqueFd& memory) noexcept;

// Throws EPROTO unless sealed_size() is `size`.
Mapping map_sealed(const UniqueFd& memory, size_t size);

} // namespace ibx::shm
