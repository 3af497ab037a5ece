#pragma once

#include <poll.h>

#include "link/shm/socket.h"

namespace ibx::shm {

// Whether the other end has closed the socket or shut it down.
inline bool hung_up(const Socket& socket) {
    pollfd state{.fd = socket.fd(), .events = POLLRDHUP};
    return poll(&state, 1, 0) > 0;
}

} // namespace ibx::shm
