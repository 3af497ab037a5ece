#pragma once

#include "link/device.h"

// Finds the adapter ports of this machine. It keeps no adapter open.
namespace ibx::verbs {

// Every port of every adapter, with the IP addresses through which rdma_cm reaches it. Where that is none on
// InfiniBand, or there is no rdma_cm, its addresses come from its GID table. Throws Failure.
std::vector<Port> find_ports(const Settings& settings);

} // namespace ibx::verbs
