#pragma once

#include <rdma/fi_domain.h>

namespace ibx::ofi {

int open_poll_set(fid_domain* domain, fi_poll_attr* attributes, fid_poll** result) noexcept;

} // namespace ibx::ofi
