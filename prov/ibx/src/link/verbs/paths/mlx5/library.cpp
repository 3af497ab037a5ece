#include "link/verbs/paths/mlx5/library.h"

#include <dlfcn.h>

#include "support/handles.h"

namespace ibx::verbs::mlx5 {

// libibverbs never unloads a driver, so the addresses stay valid.
std::optional<Library> Library::of(ibv_device* device) noexcept {
    const Handle<void, dlclose> loaded(dlopen("libmlx5.so.1", RTLD_NOW | RTLD_NOLOAD));
    if (!loaded) return std::nullopt;
    const auto find = [&]<typename Call>(Call& call, const char* name) {
        return call = reinterpret_cast<Call>(dlsym(loaded.get(), name));
    };
    decltype(&mlx5dv_is_supported) drives = nullptr;
    Library library{};
    const bool usable = find(drives, "mlx5dv_is_supported") && drives(device) &&
                        find(library.create_cq, "mlx5dv_create_cq") &&
                        find(library.init_obj, "mlx5dv_init_obj");
    return usable ? std::optional(library) : std::nullopt;
}

} // namespace ibx::verbs::mlx5
