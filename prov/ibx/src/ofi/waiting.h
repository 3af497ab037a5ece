#pragma once

#include <rdma/fi_eq.h>

// The wait objects of completion queues, counters and event queues.
namespace ibx::ofi {

// Whether an object opened with that wait object can be slept on. Throws Failure for one that ibx lacks.
bool is_waitable(fi_wait_obj kind);

// FI_GETWAIT and FI_GETWAITOBJ. `fd` is negative for an object that cannot be slept on.
int control_wait(int command, void* argument, int fd);

} // namespace ibx::ofi
