#pragma once

#include "link/shm/socket.h"
#include "options.h"

// The Unix socket on which clients reach the daemon.
namespace ibx::proxyd {

// The listening socket, and its file for as long as this lives.
class ServerSocket {
public:
    explicit ServerSocket(const Options& options); // throws Failure
    ~ServerSocket();

    const shm::Socket& socket() const { return socket_; }

private:
    std::string path_;
    shm::Socket socket_;
};

} // namespace ibx::proxyd
