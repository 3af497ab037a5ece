#pragma once

#include <infiniband/mlx5dv.h>

#include <optional>

// The calls of the libmlx5 that libibverbs has loaded. ibx does not link that library: it must be of the very
// release of libibverbs, and an MPI may have brought its own, with which the system's would not load.
namespace ibx::verbs::mlx5 {

struct Library {
    // Nothing unless it drives this device.
    static std::optional<Library> of(ibv_device* device) noexcept;

    decltype(&mlx5dv_create_cq) create_cq;
    decltype(&mlx5dv_init_obj) init_obj;
};

} // namespace ibx::verbs::mlx5
