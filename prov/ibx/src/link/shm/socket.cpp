#include "link/shm/socket.h"

#include <poll.h>

#include <cstring>

#include "support/failure.h"
#include "support/unix_socket.h"

namespace ibx::shm {
namespace {

constexpr int kFlags = SOCK_CLOEXEC | SOCK_NONBLOCK;

// A packet with room for descriptors.
struct Envelope {
    Envelope(const std::byte* data, size_t size) : part{const_cast<std::byte*>(data), size} {}

    iovec part;
    alignas(cmsghdr) char control[CMSG_SPACE(Socket::kMaxFds * sizeof(int))]{};
    msghdr header{
        .msg_iov = &part, .msg_iovlen = 1, .msg_control = control, .msg_controllen = sizeof control};
};

bool peer_is_gone(int error) { return error == EPIPE || error == ECONNRESET; }

} // namespace

Socket Socket::create() {
    return Socket(checked(socket(AF_UNIX, SOCK_SEQPACKET | kFlags, 0), "creating a Unix socket"));
}

std::pair<Socket, Socket> Socket::pair() {
    int ends[2];
    checked(socketpair(AF_UNIX, SOCK_SEQPACKET | kFlags, 0, ends), "creating a pair of Unix sockets");
    return {Socket(ends[0]), Socket(ends[1])};
}

Socket Socket::bind(std::string_view name) {
    const UnixAddress address(name);
    Socket socket = create();
    if (::bind(socket.fd(), address.get(), address.size()) == 0) return socket;
    if (errno != EADDRINUSE) fail_from_errno("binding a Unix socket");
    return {};
}

void Socket::listen() const { checked(::listen(fd(), SOMAXCONN), "listening on a Unix socket"); }

Socket Socket::accept() const {
    const int accepted = accept4(fd(), nullptr, nullptr, kFlags);
    if (accepted < 0 && errno != EAGAIN) fail_from_errno("accepting on a Unix socket");
    return Socket(accepted);
}

Socket Socket::dial(std::string_view name) {
    const UnixAddress address(name);
    Socket socket = create();
    if (connect(socket.fd(), address.get(), address.size()) == 0) return socket;
    if (errno == EAGAIN) fail(FI_EAGAIN, "the listener's backlog is full");
    if (errno != ECONNREFUSED && errno != ENOENT) fail_from_errno("connecting a Unix socket");
    return {};
}

ucred Socket::peer() const { return peer_of(fd()); }

bool Socket::send(std::span<const std::byte> message, std::span<const int> fds) const {
    Envelope envelope(message.data(), message.size());
    cmsghdr* rights = CMSG_FIRSTHDR(&envelope.header);
    *rights = {.cmsg_len = CMSG_LEN(fds.size_bytes()), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
    std::copy(fds.begin(), fds.end(), reinterpret_cast<int*>(CMSG_DATA(rights)));
    envelope.header.msg_controllen = fds.empty() ? 0 : CMSG_SPACE(fds.size_bytes());

    if (sendmsg(fd(), &envelope.header, MSG_NOSIGNAL) >= 0) return true;
    if (errno == ETOOMANYREFS) {
        fail(FI_EAGAIN, "too many descriptors are in flight; raise the limit on open files (ulimit -n)");
    }
    if (!peer_is_gone(errno)) fail_from_errno("sending on a Unix socket");
    return false;
}

std::optional<Socket::Received> Socket::receive(std::span<std::byte> buffer) const {
    Envelope envelope(buffer.data(), buffer.size());
    const ssize_t size = recvmsg(fd(), &envelope.header, MSG_CMSG_CLOEXEC | MSG_TRUNC);
    if (size < 0 && errno == EAGAIN) return std::nullopt;
    if (size < 0 && peer_is_gone(errno)) return Received{};

    Received received{.size = static_cast<size_t>(checked(size, "receiving on a Unix socket"))};
    size_t count = 0;
    if (const cmsghdr* rights = CMSG_FIRSTHDR(&envelope.header); rights && rights->cmsg_type == SCM_RIGHTS) {
        const auto* fds = reinterpret_cast<const int*>(CMSG_DATA(rights));
        for (; CMSG_LEN(count * sizeof(int)) < rights->cmsg_len; ++count) {
            received.fds.at(count) = UniqueFd(fds[count]);
        }
    }
    if (envelope.header.msg_flags & MSG_CTRUNC) {
        if (count == kMaxFds) fail(EPROTO, "the peer sent too many descriptors");
        errno = EMFILE;
        fail_from_errno("receiving shared memory");
    }
    return received;
}

void Socket::nudge() const noexcept { ::send(fd(), "", 1, MSG_NOSIGNAL); }

void Socket::discard_nudges() const noexcept {
    std::array<mmsghdr, 16> packets{};
    recvmmsg(fd(), packets.data(), packets.size(), 0, nullptr);
}

bool Socket::hung_up() const noexcept {
    pollfd state{.fd = fd(), .events = POLLRDHUP};
    return poll(&state, 1, 0) > 0;
}

void Socket::hang_up() const noexcept { shutdown(fd(), SHUT_RDWR); }

} // namespace ibx::shm
