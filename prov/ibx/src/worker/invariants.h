#pragma once

#include "worker/worker.h"

namespace ibx {

// Asserts what holds of a worker whenever no call is under way. Only tests link it: the simulation and the
// fuzzer call it after each of their steps.
void check_invariants(Worker& worker);

} // namespace ibx
