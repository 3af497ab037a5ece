#include "link/shm/direct_reader.h"

#include <rdma/fi_errno.h>
#include <sys/uio.h>

#include <algorithm>
#include <cerrno>

namespace ibx::shm {
namespace {

// Long enough to hide the system call, short enough not to hold up other peers.
constexpr uint64_t kPieceBytes = 512 << 10;

// At most kPieceBytes of a list of fragments, from an offset on.
struct Piece {
    Piece(std::span<const Fragment> fragments, uint64_t skip) {
        for (const Fragment& fragment : fragments) {
            const uint64_t skipped = std::min(skip, fragment.length);
            const uint64_t length = std::min(fragment.length - skipped, kPieceBytes - bytes);
            skip -= skipped;
            bytes += length;
            if (length > 0) parts[count++] = {reinterpret_cast<void*>(fragment.address + skipped), length};
        }
    }

    iovec parts[kMaxFragments];
    size_t count = 0;
    uint64_t bytes = 0;
};

Piece local_piece(const Transfer& transfer, uint64_t skip) {
    return {{transfer.local, transfer.local_count}, skip};
}

} // namespace

void DirectReader::add(Transfer& transfer) { queue_.push_back(transfer); }

Transfer* DirectReader::step() {
    Transfer& transfer = queue_.front();
    transfer.error = copy_piece(transfer);
    if (transfer.error == 0 && local_piece(transfer, copied_).bytes > 0) return nullptr;
    copied_ = 0;
    return &queue_.pop_front();
}

int DirectReader::copy_piece(Transfer& transfer) {
    if (!permitted() || transfer.direction != Transfer::Direction::read) return FI_EOPNOTSUPP;
    const Piece local = local_piece(transfer, copied_);
    const Piece remote({transfer.remote, transfer.remote_count}, copied_);
    if (local.bytes != remote.bytes) return FI_EINVAL;

    const ssize_t copied = process_vm_readv(pid_, local.parts, local.count, remote.parts, remote.count, 0);
    if (copied >= 0) {
        copied_ += copied;
        return 0;
    }
    if (errno == EFAULT) return FI_EFAULT;
    pid_ = 0; // a seccomp filter may answer with any code at all
    return FI_EOPNOTSUPP;
}

void DirectReader::abandon() {
    while (busy()) queue_.pop_front();
    copied_ = 0;
}

} // namespace ibx::shm
