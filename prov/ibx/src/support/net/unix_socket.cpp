#include "support/net/unix_socket.h"

#include <cstddef>

#include "support/failure.h"

namespace ibx {

UnixAddress::UnixAddress(std::string_view name) : size_(offsetof(sockaddr_un, sun_path) + name.size()) {
    if (name.size() >= sizeof address_.sun_path) {
        fail(FI_EINVAL, "the socket name ", quote(name), " is too long; the most is ",
             sizeof address_.sun_path - 1, " bytes");
    }
    name.copy(address_.sun_path, name.size());
}

ucred peer_of(int socket) {
    ucred credentials{};
    socklen_t size = sizeof credentials;
    checked(getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &credentials, &size), "asking who the peer is");
    return credentials;
}

} // namespace ibx
