#pragma once

// Whether two processes of one job may read each other's memory.
namespace ibx::info {

// The errno of process_vm_readv, or 0. Call it before any thread starts. Throws Failure.
int try_reading_a_sibling();

// Both ends of a loopback are this process, which may read itself where two ranks could not. This takes
// that right from the calling thread, and from those that it starts.
void give_up_reading_memory();

} // namespace ibx::info
