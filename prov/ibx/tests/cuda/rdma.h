// GPUDirect RDMA: dmabufs, the adapters' windows, and their writes that the GPU does not see yet.
#pragma once

#include <span>

#include "cuda/api.h"

namespace ibx::cuda::model {

void land_writes_to(Device device);
// The GPU has written these bytes, and an adapter's earlier write must not replace them when it lands.
void supersede_unseen_writes(std::span<const std::byte> written);

} // namespace ibx::cuda::model
