#pragma once

#include "options.h"

namespace ibx::bench {

// Forks a partner and runs the chosen cases with it. Returns the exit status, in both processes.
int time_cases(const Options& options);

} // namespace ibx::bench
