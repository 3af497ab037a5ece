#include "ofi/waiting.h"

#include <poll.h>

#include "ofi/object.h"

namespace ibx::ofi {
namespace {

// There is one descriptor, and it never changes.
int list_descriptor(fi_wait_pollfd& list, int fd) {
    list.change_index = 1;
    if (std::exchange(list.nfds, 1) == 0) return -FI_ETOOSMALL;
    if (!list.fd) return -FI_EINVAL;
    *list.fd = {.fd = fd, .events = POLLIN};
    return 0;
}

} // namespace

fi_wait_obj choose_wait_object(fi_wait_obj asked) {
    if (asked == FI_WAIT_NONE || asked == FI_WAIT_POLLFD) return asked;
    require(asked == FI_WAIT_UNSPEC || asked == FI_WAIT_FD || asked == FI_WAIT_YIELD || asked == FI_WAIT_SET,
            "that wait object is not supported; use FI_WAIT_FD or FI_WAIT_UNSPEC", FI_ENOSYS);
    return FI_WAIT_FD;
}

int control_wait(int command, void* argument, fi_wait_obj kind, int fd) {
    if (command != FI_GETWAIT && command != FI_GETWAITOBJ) return -FI_ENOSYS;
    if (!argument) return -FI_EINVAL;
    if (command == FI_GETWAITOBJ) {
        *static_cast<fi_wait_obj*>(argument) = kind;
        return 0;
    }
    if (kind == FI_WAIT_NONE) return -FI_ENODATA;
    if (kind == FI_WAIT_POLLFD) return list_descriptor(*static_cast<fi_wait_pollfd*>(argument), fd);
    *static_cast<int*>(argument) = fd;
    return 0;
}

} // namespace ibx::ofi
