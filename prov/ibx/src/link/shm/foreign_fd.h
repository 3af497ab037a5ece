#pragma once

#include <sys/types.h>

#include <optional>

#include "support/handles.h"

// Closing a descriptor that another process passed can block for as long as that process likes: a TCP
// socket lingers, and a FUSE file waits for its server. So can closing a Unix socket that has such a
// descriptor unread in its queue. Nothing here makes its caller wait for either.
namespace ibx::shm {

// Closes it on a thread of its own. Until then it counts against `sender`.
void close_in_background(UniqueFd fd, std::optional<uid_t> sender = {}) noexcept;

// Owns a descriptor that came over a socket.
class ForeignFd {
public:
    ForeignFd() = default;
    ForeignFd(int fd, uid_t sender) noexcept : fd_(fd), sender_(sender) {}
    ForeignFd(ForeignFd&&) = default;
    ForeignFd& operator=(ForeignFd other) noexcept {
        std::swap(fd_, other.fd_);
        std::swap(sender_, other.sender_);
        return *this;
    }
    ~ForeignFd();

    const UniqueFd& get() const { return fd_; }

    // False while so many of this user's are stuck in close that taking more would pile threads up.
    static bool accepts_from(uid_t sender);

private:
    UniqueFd fd_;
    uid_t sender_ = 0;
};

} // namespace ibx::shm
