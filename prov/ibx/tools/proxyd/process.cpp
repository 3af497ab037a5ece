#include "process.h"

#include <sys/stat.h>

namespace ibx::proxyd {
namespace {

constexpr int kPeerPidfd = 77; // SO_PEERPIDFD, which Debian 12's headers lack

ino_t inode_of_peers_pidfd(const shm::Socket& socket) {
    int fd = -1;
    socklen_t size = sizeof fd;
    if (getsockopt(socket.fd(), SOL_SOCKET, kPeerPidfd, &fd, &size) != 0) return 0;
    const UniqueFd pidfd(fd);
    struct stat status {};
    fstat(pidfd.get(), &status);
    return status.st_ino;
}

} // namespace

Process Process::calling(const shm::Socket& socket) {
    const ucred peer = socket.peer();
    return {peer.uid, peer.pid, inode_of_peers_pidfd(socket)};
}

} // namespace ibx::proxyd
