#pragma once

#include "link/verbs/paths/data_path.h"

// FI_IBX_MLX5_DIRECT: libmlx5 creates the queues, and the link writes their work queue entries (WQEs) and
// reads their completion queue entries (CQEs) itself. It has not run on hardware.
namespace ibx::verbs::mlx5 {

// For an mlx5 adapter. Throws Failure if the link cannot have that path.
std::shared_ptr<DataPath> open_direct_path(const Adapter& adapter, bool private_receives);

} // namespace ibx::verbs::mlx5
