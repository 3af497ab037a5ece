#pragma once

#include "link/shm/socket.h"

// The identity of a client, which its limits are counted against.
namespace ibx::proxyd {

// Who is at the other end of a socket, as the kernel tells it.
struct Process {
    uid_t user;
    pid_t pid;    // 0 for all that are outside the daemon's pid namespace
    ino_t serial; // tells those apart too, from Linux 6.9; the same for all before

    static Process calling(const shm::Socket& socket); // throws Failure
    bool operator==(const Process&) const = default;
};

} // namespace ibx::proxyd
