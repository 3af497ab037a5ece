#pragma once

#include <sys/types.h>

#include "link/link.h"
#include "link/shm/layout.h"
#include "link/shm/socket.h"

namespace ibx::shm {

// AMD's processors stream frames at least as fast as the kernel copies for both processes.
inline bool direct_copies_pay() {
#ifdef __x86_64__
    return !__builtin_cpu_is("amd");
#else
    return true;
#endif
}

// Has the kernel carry out one connection's transfers, in order, a bounded piece at a time. Short
// transfers share a system call.
//
// process_vm_writev checks no key, so a side that closes must be able to stop the other's write. The
// call therefore takes its remote iovecs from the lane, where the target can clear them.
class DirectCopier {
public:
    static constexpr size_t kMostPerPiece = kMostWriteTargets;

    DirectCopier(Lane& inbound, Lane& outbound, const Socket& socket)
        : inbound_(inbound), outbound_(outbound), socket_(socket) {}
    DirectCopier(const DirectCopier&) = delete;
    ~DirectCopier() { abandon(); }

    // With pid 0, every transfer ends in FI_EOPNOTSUPP.
    void set_peer(pid_t pid) {
        pid_ = pid;
        permitted_ = pid != 0;
    }
    bool permitted() const { return permitted_; }
    // Learns now what the first transfer would, and copies nothing.
    bool try_permission();

    void add(Transfer& transfer) { queue_.push_back(transfer); }
    bool busy() const { return !queue_.empty(); }

    // Copies one piece. take_finished() then gives at most kMostPerPiece transfers, and null after the last.
    // FI_ECONNRESET says that the peer is gone.
    void copy_piece();
    Transfer* take_finished();

    bool peer_is_writing() const { return inbound_.ring.writing.load() != 0; }

    // For after this side has announced that it is closed. On return the peer writes here no more.
    void shut_peer_out() noexcept;

    void abandon();

private:
    struct Piece;

    int read(const Piece& local, const Piece& remote);
    int write(const Piece& local, const Piece& remote);
    int account_for(ssize_t copied);
    bool peer_is_there();

    Lane& inbound_;
    Lane& outbound_;
    const Socket& socket_;
    List<Transfer, Transfer> queue_;
    uint64_t copied_ = 0; // from the start of the first transfer
    int error_ = 0;       // of the first transfer
    pid_t pid_ = 0;
    bool permitted_ = false;
    TimePoint seen_alive_{};
};

} // namespace ibx::shm
