#pragma once

#include <rdma/fi_atomic.h>

namespace ibx::ofi {

int query_atomic(fid_domain* domain, fi_datatype datatype, fi_op operation, fi_atomic_attr* attributes,
                 uint64_t flags) noexcept;

} // namespace ibx::ofi
