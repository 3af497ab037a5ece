// Watches and fails what the provider allocates. The linker's --wrap sends its calls here, and nobody else's.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#pragma GCC visibility push(default)
namespace ibx::simulation {

struct Holdings {
    size_t blocks;
    size_t block_bytes;
    size_t heap_bytes; // the same blocks, with what glibc's allocator adds to each
    size_t mapped_bytes;
};

// Counts from its first call on.
Holdings provider_holdings();

// Fails the nth allocation from now of memory, a mapping or a descriptor. 0 fails none.
void fail_allocation(uint64_t nth);
// The function that has failed since, or empty.
std::string failed_allocation();
// While this is set, every operator new fails.
void set_out_of_memory(bool out);

} // namespace ibx::simulation
#pragma GCC visibility pop
