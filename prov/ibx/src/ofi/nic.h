#pragma once

#include <rdma/fabric.h>

#include "link/device.h"
#include "memory/topology.h"

namespace ibx::ofi {

// The description by which MPI picks the nearest adapter. The fi_info that gets it owns it.
fid_nic* describe_nic(const Port& port, const Locality& locality);

// A copy that libfabric may free. Throws Failure.
char* copy_string(const std::string& text);

} // namespace ibx::ofi
