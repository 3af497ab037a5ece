#pragma once

#include <rdma/fi_eq.h>

// The wait objects of completion queues, counters and event queues.
namespace ibx::ofi {

// What serves the one asked for: FI_WAIT_NONE, FI_WAIT_FD or FI_WAIT_POLLFD. Throws Failure if nothing does.
fi_wait_obj choose_wait_object(fi_wait_obj asked);

// FI_GETWAIT and FI_GETWAITOBJ. `fd` means nothing with FI_WAIT_NONE.
int control_wait(int command, void* argument, fi_wait_obj kind, int fd);

} // namespace ibx::ofi
