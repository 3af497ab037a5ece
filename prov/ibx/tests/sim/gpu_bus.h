#pragma once

#include "cuda/bus.h"

namespace ibx::sim {

// The way to the simulated CUDA driver's memory, or null unless this process has loaded that driver. Call
// without the lock, as it takes the dynamic loader's.
cuda::model::Bus* gpu_bus();

} // namespace ibx::sim
