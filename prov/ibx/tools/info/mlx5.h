#pragma once

#include <optional>

#include "info/check.h"

namespace ibx::info {

// Tries FI_IBX_MLX5_DIRECT on a route, whether it is set or not. Nothing unless the route has an mlx5
// adapter. It changes this process's settings, so it comes last.
std::optional<Finding> check_direct_path(const Route& route, const Settings& settings);

} // namespace ibx::info
