#pragma once

#include <rdma/fi_endpoint.h>
#include <rdma/fi_tagged.h>

#include "match/shared_receives.h"
#include "ofi/domain.h"

namespace ibx::ofi {

// A receive context that endpoints share: fi_srx_context(). It takes untagged receives from any source.
// They may be posted before any endpoint joins, so it lives on the first worker, and its members do too.
struct SharedContext : Object<SharedContext, fid_ep>, Resident {
    SharedContext(Domain& owner, const fi_rx_attr* attributes, void* context);

    void before_closing();

    const Use<Domain> domain;
    const uint64_t op_flags;
    SharedReceives receives;
};

extern fi_ops_tagged no_tagged_ops; // refuses every call

} // namespace ibx::ofi
