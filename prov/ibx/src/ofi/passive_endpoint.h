#pragma once

#include <rdma/fi_endpoint.h>

#include "support/net/address.h"

namespace ibx::ofi {

int open_passive_endpoint(fid_fabric* fabric, fi_info* info, fid_pep** result, void* context) noexcept;

// Nothing unless the handle is an open passive endpoint. Throws Failure.
std::optional<Address> name_of_passive_endpoint(fid* handle);

// If the handle is an open passive endpoint, that lets go of its address for an active one. Throws Failure.
std::optional<Address> take_over_address(fid* handle);

} // namespace ibx::ofi
