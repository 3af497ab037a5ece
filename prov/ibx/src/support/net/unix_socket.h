#pragma once

#include <sys/socket.h>
#include <sys/un.h>

#include <string_view>

// Naming a Unix socket, and asking who is at its other end. Both throw Failure.
namespace ibx {

// A name that starts with '\0' is abstract; any other is a path.
class UnixAddress {
public:
    explicit UnixAddress(std::string_view name);

    const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&address_); }
    socklen_t size() const { return size_; }

private:
    sockaddr_un address_{.sun_family = AF_UNIX};
    socklen_t size_;
};

ucred peer_of(int socket);

} // namespace ibx
