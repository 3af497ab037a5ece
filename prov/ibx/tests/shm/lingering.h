// A descriptor whose last close blocks, for the tests of whoever may be passed one.
#pragma once

#include <arpa/inet.h>

#include <cstring>
#include <vector>

#include "harness/check.h"
#include "link/shm/socket.h"

namespace ibx::test {

// Makes loopback TCP sockets with unsent data, which linger for an hour or until this is destroyed.
class Lingering {
public:
    Lingering() {
        socklen_t size = sizeof address_;
        check_system(setsockopt(listener_.get(), SOL_SOCKET, SO_RCVBUF, &kLeastBuffer, sizeof kLeastBuffer));
        check_system(bind(listener_.get(), address(), size));
        check_system(getsockname(listener_.get(), address(), &size));
        check_system(listen(listener_.get(), SOMAXCONN));
    }

    Fd make() {
        Fd made(check_system(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0)));
        check_system(setsockopt(made.get(), SOL_SOCKET, SO_SNDBUF, &kLeastBuffer, sizeof kLeastBuffer));
        check_system(connect(made.get(), address(), sizeof address_));
        const char bytes[4096]{};
        while (send(made.get(), bytes, sizeof bytes, MSG_DONTWAIT) > 0) continue;
        const linger hour{1, 3600};
        check_system(setsockopt(made.get(), SOL_SOCKET, SO_LINGER, &hour, sizeof hour));
        return made;
    }

    // Sends a packet with `count` of them, and keeps no copy.
    void pass(int socket, std::span<const std::byte> packet, size_t count = 1) {
        std::vector<Fd> passed(count);
        for (Fd& each : passed) each = make();
        static_assert(sizeof(Fd) == sizeof(int));
        std::vector<cmsghdr> control(2 + count);
        control[0] = {CMSG_LEN(count * sizeof(int)), SOL_SOCKET, SCM_RIGHTS};
        std::memcpy(&control[1], static_cast<const void*>(passed.data()), count * sizeof(int));
        iovec part{const_cast<std::byte*>(packet.data()), packet.size()};
        const msghdr header{.msg_iov = &part,
                            .msg_iovlen = 1,
                            .msg_control = control.data(),
                            .msg_controllen = control[0].cmsg_len};
        check_system(sendmsg(socket, &header, MSG_NOSIGNAL));
    }

    // Sends them in each way that could have the receiver close one, over a new socket each time.
    std::vector<shm::Socket> pass_every_way(const std::string& name, std::span<const std::byte> packet) {
        std::vector<shm::Socket> sockets(5);
        for (shm::Socket& each : sockets) each = shm::Socket::dial(name);
        pass(sockets[0].fd(), packet);
        pass(sockets[1].fd(), packet, shm::Socket::kMaxFds + 3); // more than a receive has room for
        sockets[2].send(packet, {});                             // behind a packet that ends the talk
        pass(sockets[2].fd(), packet);
        sockets[3].send({}, {}); // behind what looks like the end
        sockets[3].send({}, {});
        pass(sockets[3].fd(), {});

        int ends[2]; // unread in a socket that is itself passed
        check_system(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends));
        const Fd near(ends[0]), far(ends[1]);
        pass(near.get(), packet);
        sockets[4].send(packet, std::array{far.get()});
        return sockets;
    }

private:
    static constexpr int kLeastBuffer = 1;

    sockaddr* address() { return reinterpret_cast<sockaddr*>(&address_); }

    sockaddr_in address_{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    Fd listener_{int(check_system(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0)))};
};

} // namespace ibx::test
