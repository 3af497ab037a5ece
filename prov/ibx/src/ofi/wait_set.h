#pragma once

#include <rdma/fi_eq.h>

#include "ofi/object.h"

// The wait objects of completion queues, counters and event queues, and the wait sets that join them.
namespace ibx::ofi {

// What serves the one asked for: FI_WAIT_NONE, FI_WAIT_FD or FI_WAIT_POLLFD. Throws Failure if nothing does.
fi_wait_obj choose_wait_object(fi_wait_obj asked);

// FI_GETWAIT and FI_GETWAITOBJ. `fd` means nothing with FI_WAIT_NONE.
int control_wait(int command, void* argument, fi_wait_obj kind, int fd);

struct WaitSet;

// The place of a queue or a counter in a wait set. It must be the last field, as the set uses the others.
class WaitSetMember {
public:
    // `fd` must become readable when the object next has something to report.
    WaitSetMember(fid_wait* set, fid& object, int fd);
    WaitSetMember(const WaitSetMember&) = delete;
    ~WaitSetMember();

private:
    const Use<WaitSet> set_;
    fid& object_;
    const int fd_;
};

int open_wait_set(fid_fabric* fabric, fi_wait_attr* attributes, fid_wait** result) noexcept;

// fi_trywait(), for wait sets and for all that they hold.
int try_wait(fid_fabric* fabric, fid** objects, int count) noexcept;

} // namespace ibx::ofi
