#pragma once

#include "ofi/endpoint.h"

// The endpoint options that say how GPU memory may move: FI_OPT_FI_HMEM_P2P, FI_OPT_CUDA_API_PERMITTED and
// FI_OPT_SHARED_MEMORY_PERMITTED. These need the worker's lock, and give -FI_ENOPROTOOPT for any other.
namespace ibx::ofi {

int get_gpu_option(const Ep& ep, int name, void* value, size_t* size);
int set_gpu_option(Ep& ep, int name, const void* value, size_t size);

} // namespace ibx::ofi
