#pragma once

#include "options.h"

namespace ibx::bench {

// Drives two endpoints from one thread, one operation at a time, so that the work can be counted.
int count_work(const Options& options);

} // namespace ibx::bench
