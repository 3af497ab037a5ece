#pragma once

#include <sys/socket.h>

#include <array>
#include <optional>
#include <span>
#include <string_view>

#include "link/shm/foreign_fd.h"

// The Unix socket under the shm link and the proxy, which also passes descriptors.
namespace ibx::shm {

// A Unix packet socket that never blocks, not even in closing, whatever descriptors its peer has sent. A name
// that starts with '\0' is abstract; any other is a path. Calls throw Failure unless they say otherwise.
class Socket {
public:
    static constexpr size_t kMaxFds = 2;

    struct Received {
        size_t size; // as sent, even if the buffer was shorter; 0 once the peer has closed
        bool ended;  // the peer has closed, which tells that from an empty packet
        std::array<ForeignFd, kMaxFds> fds;
    };

    Socket() = default;
    Socket(Socket&&) = default;
    Socket& operator=(Socket other) noexcept {
        std::swap(fd_, other.fd_);
        std::swap(role_, other.role_);
        return *this;
    }
    ~Socket();

    static Socket create();
    static std::pair<Socket, Socket> pair();

    // False, or empty, if the name is taken.
    bool take_name(std::string_view name) const;
    static Socket bind(std::string_view name);

    void listen();
    // Empty if nobody waits. With no descriptor left it throws, and the caller stays in the backlog.
    Socket accept() const;
    // Refuses the oldest caller, even with no descriptor left. False if there was none.
    bool refuse_caller() const noexcept;

    // False, or empty, if nobody listens. FI_EAGAIN if the backlog is full.
    bool connect(std::string_view name);
    static Socket dial(std::string_view name);

    ucred peer() const;

    // False if the peer has gone. FI_EAGAIN if it has left too much unread, and ETOOMANYREFS if this user has
    // too many descriptors in flight.
    bool send(std::span<const std::byte> message, std::span<const int> fds = {}) const;
    bool has_unread_output() const noexcept;

    // A packet with more than `most_fds` descriptors is EPROTO, and stays in the queue.
    std::optional<Received> receive(std::span<std::byte> buffer, size_t most_fds = 0) const;

    // After the handshake, packets only wake their receiver.
    void send_wakeup() const noexcept;
    void discard_wakeups() const;

    void hang_up() const noexcept; // even if a forked child still has a copy

    int fd() const { return fd_.get(); }
    explicit operator bool() const { return static_cast<bool>(fd_); }

private:
    enum class Role : uint8_t { unconnected, listening, connected };

    Socket(int fd, Role role) noexcept;
    bool empty_queue() const noexcept;
    bool empty_backlog() const noexcept;

    UniqueFd fd_;
    Role role_ = Role::unconnected;
};

} // namespace ibx::shm
