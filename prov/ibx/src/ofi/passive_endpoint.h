#pragma once

#include <rdma/fi_endpoint.h>

#include "support/net/address.h"

// A passive endpoint owns the listeners on one address, and reports each admitted request as FI_CONNREQ.
namespace ibx::ofi {

int open_passive_endpoint(fid_fabric* fabric, fi_info* info, fid_pep** result, void* context) noexcept;

// Nothing unless the handle is an open passive endpoint. Throws Failure.
std::optional<Address> name_of_passive_endpoint(fid* handle);

// If the handle is an open passive endpoint, releases its address, so that an active endpoint can bind it.
// Throws Failure.
std::optional<Address> take_over_address(fid* handle);

} // namespace ibx::ofi
