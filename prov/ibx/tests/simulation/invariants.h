#pragma once

#pragma GCC visibility push(default)
namespace ibx::simulation {

// Asserts the provider's invariants for every open domain. No call of the provider may be under way.
void check_all_invariants();

} // namespace ibx::simulation
#pragma GCC visibility pop
