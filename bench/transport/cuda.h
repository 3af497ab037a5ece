// The CUDA driver, loaded at the first call, so that the programs build and run without it.
#pragma once

#include <string>

#include "cuda/api.h"

// Calls a function of cuda/api.h, and gives its result. CUDA_MUST throws unless that is success.
#define CUDA_TRY(name, ...)                                                                               \
    [] {                                                                                                  \
        static const auto function = reinterpret_cast<decltype(&cuda::name)>(find_in_cuda_driver(#name)); \
        return function;                                                                                  \
    }()(__VA_ARGS__)
#define CUDA_MUST(name, ...) check_cuda(#name, CUDA_TRY(name, __VA_ARGS__))

namespace ibx::bench {

void* find_in_cuda_driver(const char* name);
void check_cuda(const char* call, cuda::Result result);

// Makes a GPU's context current for good, and says which are in use. The processes of a pair, which must have
// forked already, take the first two GPUs, or share the only one.
std::string use_gpu(bool leading);

inline cuda::Pointer as_cuda_pointer(const void* memory) { return reinterpret_cast<cuda::Pointer>(memory); }

} // namespace ibx::bench
