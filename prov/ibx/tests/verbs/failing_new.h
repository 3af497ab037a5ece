#pragma once

#include <cstddef>

namespace ibx::verbs_test {

// Makes this thread's nth allocation from now throw, not counting the simulated adapter's. 0 fails none.
void fail_allocation(size_t nth);
bool allocation_failed();

} // namespace ibx::verbs_test
