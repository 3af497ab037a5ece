#pragma once

#include <cstddef>
#include <cstdint>

// The arithmetic of fi_atomic(3). Datatypes and operations are libfabric's numbers, unchecked.
namespace ibx {

enum class AtomicForm { plain, fetching, comparing };

// 0 for an unknown datatype.
size_t atomic_size(uint32_t datatype);

bool atomic_defined(uint32_t datatype, uint32_t operation, AtomicForm form);
bool atomic_compares(uint32_t operation);

// After this, apply_atomic() allocates nothing, and so cannot fail half-way.
void prepare_for_atomics();

// Applies a defined operation to the `size` bytes of elements at `target`. No array needs alignment, and
// the others are null where the operation does not use them.
void apply_atomic(uint32_t datatype, uint32_t operation, std::byte* target, size_t size,
                  const std::byte* operands, const std::byte* comparands, std::byte* old_values);

} // namespace ibx
