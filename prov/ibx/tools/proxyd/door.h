#pragma once

#include "link/shm/socket.h"
#include "options.h"

namespace ibx::proxyd {

// The listening socket, and its file for as long as this lives.
class Door {
public:
    explicit Door(const Options& options); // throws Failure
    ~Door();

    const shm::Socket& socket() const { return socket_; }

private:
    std::string path_;
    shm::Socket socket_;
};

} // namespace ibx::proxyd
