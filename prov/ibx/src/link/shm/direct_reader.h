#pragma once

#include <sys/types.h>

#include "link/link.h"

namespace ibx::shm {

// Pulls one connection's transfers out of the peer's memory, in order, a bounded piece at a time.
class DirectReader {
public:
    DirectReader() = default;
    DirectReader(const DirectReader&) = delete;
    ~DirectReader() { abandon(); }

    // With pid 0, every transfer ends in FI_EOPNOTSUPP.
    void set_peer(pid_t pid) { pid_ = pid; }
    bool permitted() const { return pid_ != 0; }

    void add(Transfer& transfer);
    bool busy() const { return !queue_.empty(); }

    // Copies one piece, and gives the transfer if that ended it.
    Transfer* step();

    void abandon();

private:
    int copy_piece(Transfer& transfer);

    List<Transfer, Transfer> queue_;
    uint64_t copied_ = 0; // of the first transfer
    pid_t pid_ = 0;
};

} // namespace ibx::shm
