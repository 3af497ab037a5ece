#pragma once

#include "link/device.h"

// Finds the adapter ports of this machine. It keeps no adapter open.
namespace ibx::verbs {

// Every port of every adapter, with the IP addresses through which rdma_cm reaches it. Throws Failure.
std::vector<Port> find_ports();

} // namespace ibx::verbs
