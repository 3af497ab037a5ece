#pragma once

#include <sys/socket.h>

#include <array>
#include <optional>
#include <span>
#include <string_view>

#include "support/handles.h"

namespace ibx::shm {

// A Unix packet socket that never blocks. A name that starts with '\0' is abstract; any other is a
// path. Calls throw Failure unless they say otherwise.
class Socket {
public:
    static constexpr size_t kMaxFds = 2;

    struct Received {
        size_t size; // as sent, even if the buffer was shorter; 0 once the peer has closed
        std::array<UniqueFd, kMaxFds> fds;
    };

    Socket() = default;
    explicit Socket(UniqueFd fd) : fd_(std::move(fd)) {}
    static std::pair<Socket, Socket> pair();

    // Empty if the name is taken.
    static Socket bind(std::string_view name);
    void listen() const;
    Socket accept() const; // empty if nobody waits

    // Empty if nobody listens. FI_EAGAIN if the backlog is full.
    static Socket dial(std::string_view name);

    ucred peer() const;

    // False if the peer has gone. FI_EAGAIN if this user has too many descriptors in flight.
    bool send(std::span<const std::byte> message, std::span<const int> fds) const;
    std::optional<Received> receive(std::span<std::byte> buffer) const;

    // After the handshake, packets only wake their receiver.
    void nudge() const noexcept;
    void discard_nudges() const noexcept;

    bool hung_up() const noexcept;
    void hang_up() const noexcept; // even if a forked child still has a copy

    int fd() const { return fd_.get(); }
    explicit operator bool() const { return static_cast<bool>(fd_); }

private:
    explicit Socket(int fd) : fd_(fd) {}
    static Socket create();

    UniqueFd fd_;
};

} // namespace ibx::shm
