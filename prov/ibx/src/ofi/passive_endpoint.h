#pragma once

#include <rdma/fi_endpoint.h>

namespace ibx::ofi {

int open_passive_endpoint(fid_fabric* fabric, fi_info* info, fid_pep** result, void* context) noexcept;

} // namespace ibx::ofi
