#pragma once

#include <rdma/fi_cm.h>
#include <rdma/fi_collective.h>

namespace ibx::ofi {

extern fi_ops_collective collective_ops;

int join_group(fid_ep* ep, const void* address, uint64_t flags, fid_mc** result, void* context) noexcept;
int query_collective(fid_domain* domain, fi_collective_op collective, fi_collective_attr* attributes,
                     uint64_t flags) noexcept;

} // namespace ibx::ofi
