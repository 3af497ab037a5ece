#include "link/shm/socket.h"

#include <linux/sockios.h>
#include <sys/eventfd.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <mutex>

#include "support/failure.h"
#include "support/net/unix_socket.h"
#include "support/threads/cancellation.h"
#include "support/threads/fork.h"

namespace ibx::shm {
namespace {

constexpr int kFlags = SOCK_CLOEXEC | SOCK_NONBLOCK;
constexpr size_t kStampBytes = CMSG_SPACE(sizeof(timeval));
constexpr int kWakeupsAtOnce = 16;
constexpr int kMostUnreadPackets = 1024;

// A packet with room for a timestamp and descriptors.
struct Message {
    Message(const std::byte* data, size_t size, size_t control_size)
        : part{const_cast<std::byte*>(data), size},
          header{.msg_iov = &part, .msg_iovlen = 1, .msg_control = control, .msg_controllen = control_size} {}

    iovec part;
    alignas(cmsghdr) char control[kStampBytes + CMSG_SPACE(Socket::kMaxFds * sizeof(int))]{};
    msghdr header;
};

// One descriptor for the whole process, given up to turn a caller away when no other is left.
struct SpareFd {
    void restore() {
        if (!fd) fd = UniqueFd(eventfd(0, EFD_CLOEXEC));
    }

    std::mutex mutex;
    UniqueFd fd;
};

bool peer_is_gone(int error) { return error == EPIPE || error == ECONNRESET; }

// A peer that died with packets unread is reported once, ahead of the packets that it had sent.
ssize_t receive_past_reset(int fd, msghdr& header, int flags) {
    const ssize_t size = recvmsg(fd, &header, flags);
    return size < 0 && errno == ECONNRESET ? recvmsg(fd, &header, flags) : size;
}

// Gives how many there were.
size_t adopt_descriptors(msghdr& header, uid_t sender, std::span<ForeignFd> owners) {
    size_t count = 0;
    for (cmsghdr* part = CMSG_FIRSTHDR(&header); part; part = CMSG_NXTHDR(&header, part)) {
        if (part->cmsg_type != SCM_RIGHTS) continue;
        const auto* fds = reinterpret_cast<const int*>(CMSG_DATA(part));
        for (; CMSG_LEN(count * sizeof(int)) < part->cmsg_len; ++count) {
            ForeignFd fd(fds[count], sender);
            if (count < owners.size()) owners[count] = std::move(fd);
        }
    }
    return count;
}

} // namespace

// Only its timestamp tells an empty packet, which may carry descriptors, from the end of the connection.
Socket::Socket(int fd, Role role) noexcept : fd_(fd), role_(role) {
    const int on = 1;
    if (fd_) setsockopt(fd, SOL_SOCKET, SO_TIMESTAMP, &on, sizeof on);
}

// Unread packets may hold descriptors whose close blocks, so they are taken out first, or else another thread
// closes the socket. An empty queue also spares the peer an ECONNRESET.
Socket::~Socket() {
    if (!fd_ || role_ == Role::unconnected) return;
    hang_up(); // so that nothing more can come
    if (role_ == Role::listening && empty_backlog()) return;
    if (role_ == Role::connected && empty_queue()) return;
    close_in_background(std::move(fd_));
}

bool Socket::empty_queue() const noexcept try {
    const size_t most_fds = peer().uid == geteuid() ? kMaxFds : 0;
    for (int packets = 0; packets < kMostUnreadPackets; ++packets) {
        const std::optional<Received> packet = receive({}, most_fds);
        if (!packet || packet->ended) return true;
    }
    return false;
} catch (const std::exception&) {
    return false;
}

bool Socket::empty_backlog() const noexcept {
    while (refuse_caller()) continue;
    return errno == EAGAIN || errno == EINVAL;
}

Socket Socket::create() {
    return {checked(socket(AF_UNIX, SOCK_SEQPACKET | kFlags, 0), "creating a Unix socket"),
            Role::unconnected};
}

std::pair<Socket, Socket> Socket::pair() {
    int ends[2];
    checked(socketpair(AF_UNIX, SOCK_SEQPACKET | kFlags, 0, ends), "creating a pair of Unix sockets");
    return {Socket(ends[0], Role::connected), Socket(ends[1], Role::connected)};
}

bool Socket::take_name(std::string_view name) const {
    const UnixAddress address(name);
    if (::bind(fd(), address.get(), address.size()) == 0) return true;
    if (errno != EADDRINUSE) fail_from_errno("binding a Unix socket");
    return false;
}

Socket Socket::bind(std::string_view name) {
    Socket socket = create();
    if (!socket.take_name(name)) return {};
    return socket;
}

void Socket::listen() {
    SpareFd& spare = per_process<SpareFd>();
    const std::lock_guard lock(spare.mutex);
    spare.restore();
    checked(::listen(fd(), SOMAXCONN), "listening on a Unix socket");
    role_ = Role::listening;
}

Socket Socket::accept() const {
    const int accepted = accept4(fd(), nullptr, nullptr, kFlags);
    if (accepted < 0 && errno != EAGAIN) fail_from_errno("accepting on a Unix socket");
    return {accepted, Role::connected};
}

// On return errno is still accept4's.
bool Socket::refuse_caller() const noexcept {
    SpareFd& spare = per_process<SpareFd>();
    const std::lock_guard lock(spare.mutex);
    int accepted = accept4(fd(), nullptr, nullptr, kFlags);
    if (accepted < 0 && errno != EAGAIN) {
        spare.fd = {};
        accepted = accept4(fd(), nullptr, nullptr, kFlags);
    }
    const int error = errno;
    { const Socket refused(accepted, Role::connected); }
    spare.restore();
    errno = error;
    return accepted >= 0;
}

bool Socket::connect(std::string_view name) {
    const UnixAddress address(name);
    if (::connect(fd(), address.get(), address.size()) == 0) {
        role_ = Role::connected;
        return true;
    }
    if (errno == EAGAIN) fail(FI_EAGAIN, "the listener's backlog is full");
    if (errno != ECONNREFUSED && errno != ENOENT) fail_from_errno("connecting a Unix socket");
    return false;
}

Socket Socket::dial(std::string_view name) {
    Socket socket = create();
    if (!socket.connect(name)) return {};
    return socket;
}

ucred Socket::peer() const { return peer_of(fd()); }

bool Socket::send(std::span<const std::byte> message, std::span<const int> fds) const {
    const Uncancellable uncancellable;
    Message packet(message.data(), message.size(), fds.empty() ? 0 : CMSG_SPACE(fds.size_bytes()));
    if (cmsghdr* rights = CMSG_FIRSTHDR(&packet.header)) {
        *rights = {.cmsg_len = CMSG_LEN(fds.size_bytes()), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
        std::copy(fds.begin(), fds.end(), reinterpret_cast<int*>(CMSG_DATA(rights)));
    }
    if (sendmsg(fd(), &packet.header, MSG_NOSIGNAL) >= 0) return true;
    if (errno == ETOOMANYREFS) {
        fail(ETOOMANYREFS,
             "this user has too many descriptors in flight; raise the limit on open files (ulimit -n)");
    }
    if (!peer_is_gone(errno)) fail_from_errno("sending on a Unix socket");
    return false;
}

bool Socket::has_unread_output() const noexcept {
    int bytes = 0;
    return ioctl(fd(), SIOCOUTQ, &bytes) == 0 && bytes > 0;
}

// The kernel closes, in this thread, any descriptor that a packet has and a receive has no room for. So this
// peeks, which copies descriptors, and takes the packet only once it has a copy of each.
std::optional<Socket::Received> Socket::receive(std::span<std::byte> buffer, size_t most_fds) const {
    const uid_t sender = most_fds > 0 ? peer().uid : 0;
    const size_t room = most_fds > 0 && ForeignFd::accepts_from(sender) ? most_fds : 0;
    Message packet(buffer.data(), buffer.size(), kStampBytes + (room ? CMSG_LEN(room * sizeof(int)) : 0));
    const ssize_t size = receive_past_reset(fd(), packet.header, MSG_PEEK | MSG_CMSG_CLOEXEC | MSG_TRUNC);
    if (size < 0 && errno == EAGAIN) return std::nullopt;

    Received received{.size = static_cast<size_t>(checked(size, "receiving on a Unix socket")),
                      .ended = size == 0 && packet.header.msg_controllen == 0};
    const size_t count = adopt_descriptors(packet.header, sender, received.fds);
    if (packet.header.msg_flags & MSG_CTRUNC) {
        if (count >= most_fds) fail(EPROTO, "the peer sent too many descriptors");
        if (room == 0) fail(EPROTO, "user ", sender, " has passed too many descriptors that will not close");
        errno = EMFILE;
        fail_from_errno("receiving shared memory");
    }
    if (msghdr nothing{}; !received.ended) receive_past_reset(fd(), nothing, 0);
    return received;
}

void Socket::send_wakeup() const noexcept {
    const Uncancellable uncancellable;
    ::send(fd(), "", 1, MSG_NOSIGNAL);
}

void Socket::discard_wakeups() const {
    for (int packets = 0; packets < kWakeupsAtOnce; ++packets) {
        if (const std::optional<Received> packet = receive({}); !packet || packet->ended) return;
    }
}

void Socket::hang_up() const noexcept { shutdown(fd(), SHUT_RDWR); }

} // namespace ibx::shm
