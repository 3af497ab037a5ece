#include "ofi/waiting.h"

#include "ofi/object.h"

namespace ibx::ofi {

bool is_waitable(fi_wait_obj kind) {
    if (kind == FI_WAIT_NONE) return false;
    require(kind == FI_WAIT_UNSPEC || kind == FI_WAIT_FD || kind == FI_WAIT_YIELD,
            "that wait object is not supported; use FI_WAIT_FD or FI_WAIT_UNSPEC", FI_ENOSYS);
    return true;
}

int control_wait(int command, void* argument, int fd) {
    if (command != FI_GETWAIT && command != FI_GETWAITOBJ) return -FI_ENOSYS;
    if (!argument) return -FI_EINVAL;
    if (command == FI_GETWAITOBJ) {
        *static_cast<fi_wait_obj*>(argument) = fd < 0 ? FI_WAIT_NONE : FI_WAIT_FD;
        return 0;
    }
    if (fd < 0) return -FI_ENODATA;
    *static_cast<int*>(argument) = fd;
    return 0;
}

} // namespace ibx::ofi
