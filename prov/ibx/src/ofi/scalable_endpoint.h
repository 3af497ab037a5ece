#pragma once

#include <rdma/fi_endpoint.h>

namespace ibx::ofi {

// fi_scalable_ep().
int open_scalable_endpoint(fid_domain* domain, fi_info* info, fid_ep** result, void* context) noexcept;

} // namespace ibx::ofi
