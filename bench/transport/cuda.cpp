#include "transport/cuda.h"

#include <dlfcn.h>

#include <array>
#include <stdexcept>

namespace ibx::bench {

void* find_in_cuda_driver(const char* name) {
    static void* const driver = dlopen("libcuda.so.1", RTLD_NOW);
    void* function = driver != nullptr ? dlsym(driver, name) : nullptr;
    if (function != nullptr) return function;
    throw std::runtime_error(std::string("--memory=cuda needs the driver for CUDA 12 or later: ") +
                             dlerror());
}

void check_cuda(const char* call, cuda::Result result) {
    if (result == cuda::kSuccess) return;
    const char* text = nullptr;
    CUDA_TRY(cuGetErrorString, result, &text);
    throw std::runtime_error(std::string(call) + ": " + (text != nullptr ? text : "unknown CUDA error"));
}

std::string use_gpu(bool leading) {
    int count = 0;
    cuda::Device device = 0;
    cuda::Context context = nullptr;
    std::array<char, 128> name{};
    CUDA_MUST(cuInit, 0);
    CUDA_MUST(cuDeviceGetCount, &count);
    CUDA_MUST(cuDeviceGet, &device, leading || count == 1 ? 0 : 1);
    CUDA_MUST(cuDeviceGetName, name.data(), name.size() - 1, device);
    CUDA_MUST(cuDevicePrimaryCtxRetain, &context, device);
    CUDA_MUST(cuCtxSetCurrent, context);
    return std::string(count == 1 ? "within one " : "between two of ") + name.data();
}

} // namespace ibx::bench
