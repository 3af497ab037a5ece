#pragma once

#include <rdma/fi_domain.h>

namespace ibx::ofi {

extern fi_ops_mr mr_ops;

// A domain's fi_control: fi_mr_map_raw and fi_mr_unmap_key.
int control_keys(fid* domain, int command, void* argument) noexcept;

} // namespace ibx::ofi
