#pragma once

#include <rdma/fi_endpoint.h>

#include "ofi/attributes.h"
#include "ofi/domain.h"

namespace ibx::ofi {

// A transmit context that endpoints share: fi_stx_context(). Its purpose is to save an adapter's queues, and
// the endpoints of a worker share those already. So it holds nothing, and has no say in which worker its
// members get: OpenSHMEM binds the contexts of all its threads to one, and they would then wait for each
// other.
struct SharedTransmit : Object<SharedTransmit, fid_stx> {
    SharedTransmit(Domain& owner, const fi_tx_attr* attributes, void* context);

    const Use<Domain> domain;
};

} // namespace ibx::ofi
