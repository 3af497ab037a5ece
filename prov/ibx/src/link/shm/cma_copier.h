#pragma once

#include <sys/types.h>

#include "link/link.h"
#include "support/handles.h"

// Zero-copy reads of a peer's private memory by cross-memory attach (CMA), which is process_vm_readv. Bytes
// count only if they came from the process that made the handshake. Nothing here writes to another process.
namespace ibx::shm {

// A random word in a process's private memory, and where it lies. A pid may come to name another program,
// through exec or reuse, but only the process that told this has that word there.
struct Canary {
    uint64_t address;
    uint64_t value;
};

// Holds a link's canary, in a page that a forked child does not inherit.
class CanaryPage {
public:
    CanaryPage(); // throws Failure
    const Canary& canary() const { return canary_; }

private:
    Mapping page_;
    Canary canary_;
};

// Has the kernel carry out one connection's reads, in order, a bounded piece at a time. Short reads share
// a system call. Each call also reads the peer's canary. A call stays within one address space, so the
// right canary proves that the bytes are the peer's.
class CmaCopier {
public:
    static constexpr size_t kMostPerPiece = 16;

    CmaCopier() = default;
    CmaCopier(const CmaCopier&) = delete;
    ~CmaCopier() { abandon(); }

    // With pid 0, every transfer ends in FI_EOPNOTSUPP.
    void set_peer(pid_t pid, const Canary& canary) {
        pid_ = pid;
        canary_ = canary;
        permitted_ = pid != 0;
    }
    bool permitted() const { return permitted_; }
    // Reads only the canary, to learn whether the kernel permits CMA from this peer.
    void try_permission();

    void add(Transfer& transfer) { queue_.push_back(transfer); }
    bool busy() const { return !queue_.empty(); }

    size_t next_length() const { return queue_.front().size(); }

    // Copies one piece, and gives its size. take_finished() then gives at most kMostPerPiece transfers, and
    // null after the last.
    size_t copy_piece();
    void fail_piece(int error) { error_ = error; }
    Transfer* take_finished();

    void abandon();

private:
    struct Piece;

    size_t read(Piece& local, Piece& remote);

    List<Transfer, Transfer> queue_;
    uint64_t copied_ = 0; // from the start of the first transfer
    int error_ = 0;       // of the first transfer
    pid_t pid_ = 0;
    Canary canary_{};
    bool permitted_ = false;
};

} // namespace ibx::shm
