#pragma once

#include "link/device.h"
#include "link/verbs/cm/id.h"

// Event channels and ids for a port that does without rdma_cm. The process's own connection manager on a UD
// queue pair (UDCM) serves them.
namespace ibx::verbs::udcm {

// Throws Failure.
SharedChannel open_channel(const Port& port, const Settings& settings);

} // namespace ibx::verbs::udcm
