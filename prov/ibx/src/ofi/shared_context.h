#pragma once

#include <rdma/fi_endpoint.h>

#include "match/shared_receives.h"
#include "ofi/domain.h"

namespace ibx::ofi {

// A receive context that endpoints share: fi_srx_context(). It takes untagged receives from any source.
struct SharedContext : Object<SharedContext, fid_ep> {
    SharedContext(Domain& owner, const fi_rx_attr* attributes, void* context);

    void before_closing();

    const Use<Domain> domain;
    Worker* worker = &domain->worker;
    const uint64_t op_flags;
    SharedReceives receives;
};

} // namespace ibx::ofi
