#pragma once

#include "support/handles.h"

// Memory that an untrusted process can share but cannot take away. Both functions throw Failure.
namespace ibx::shm {

UniqueFd create_sealed(const char* name, size_t size);

// EPROTO unless touching the memory is safe whatever its sender does later.
Mapping map_sealed(const UniqueFd& memory, size_t size);

} // namespace ibx::shm
