#pragma once

#include "info/machine.h"
#include "info/table.h"

namespace ibx::info {

// The GPUs and their paths, or one line that says why there are none. It loads the CUDA driver.
std::vector<Table> gpu_tables(const Machine& machine);

} // namespace ibx::info
