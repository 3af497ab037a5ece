#pragma once

#include <sys/types.h>

#include "support/text.h"

namespace ibx {

// The abstract Unix socket on which a process gives its state dump to its own user, without the
// leading zero byte.
inline std::string state_socket_name(uid_t user, pid_t process) {
    return concat("ibx/", user, "/state/", process);
}

// Opens that socket, unless the process has it already.
void serve_state_dumps();

} // namespace ibx
