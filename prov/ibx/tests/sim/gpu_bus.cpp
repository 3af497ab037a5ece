#include "sim/gpu_bus.h"

#include <dlfcn.h>
#include <link.h>

#include <atomic>
#include <string_view>

namespace ibx::sim {
namespace {

constexpr const char* kCudaDriver = "libcuda.so.1";

// Asking dlopen would search the disk for each registration.
bool is_cuda_driver_loaded() {
    const auto is_driver = [](dl_phdr_info* library, size_t, void*) -> int {
        return std::string_view(library->dlpi_name).ends_with(kCudaDriver);
    };
    return dl_iterate_phdr(is_driver, nullptr) != 0;
}

} // namespace

cuda::model::Bus* gpu_bus() {
    static std::atomic<cuda::model::Bus*> found;
    if (found || !is_cuda_driver_loaded()) return found;
    void* driver = dlopen(kCudaDriver, RTLD_NOW | RTLD_NOLOAD);
    void* entry = driver ? dlsym(driver, "ibx_sim_cuda_bus") : nullptr;
    if (entry) found = reinterpret_cast<decltype(&cuda::model::ibx_sim_cuda_bus)>(entry)();
    return found;
}

} // namespace ibx::sim
