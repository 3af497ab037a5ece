#pragma once

#include <cstddef>
#include <cstdint>

// The arithmetic of fi_atomic(3). Datatypes and operations are libfabric's numbers, unchecked.
namespace ibx {

enum class AtomicForm { plain, fetching, comparing };

// 0 for an unknown datatype.
size_t atomic_size(uint32_t datatype);
size_t atomic_alignment(uint32_t datatype);

bool atomic_defined(uint32_t datatype, uint32_t operation, AtomicForm form);
bool atomic_compares(uint32_t operation);

// Applies a defined operation to the `size` bytes of elements at `target`, which is aligned. The other
// arrays need no alignment, and are null where the operation does not use them.
void apply_atomic(uint32_t datatype, uint32_t operation, std::byte* target, size_t size,
                  const std::byte* operands, const std::byte* comparands, std::byte* old_values);

} // namespace ibx
