#include "link/shm/cma_copier.h"

#include <rdma/fi_errno.h>
#include <sys/mman.h>
#include <sys/uio.h>

namespace ibx::shm {
namespace {

// Long enough to hide the system call, short enough not to hold up other peers.
constexpr uint64_t kPieceBytes = 512 << 10;

static_assert(kMaxFragments <= CmaCopier::kMostPerPiece);

} // namespace

CanaryPage::CanaryPage()
    : page_(sizeof Canary::value, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS),
      canary_{reinterpret_cast<uintptr_t>(page_.data()), random_bits()} {
    std::memcpy(page_.data(), &canary_.value, sizeof canary_.value);
}

// One side's memory in a system call. The canary comes first.
struct CmaCopier::Piece {
    bool has_room_for(size_t fragments) const {
        return bytes < kPieceBytes && count + fragments <= std::size(parts);
    }

    void add(std::span<const Fragment> fragments, uint64_t offset) {
        Fragment range[kMaxFragments];
        for (const Fragment& fragment : select_range(fragments, offset, kPieceBytes - bytes, range)) {
            parts[count++] = {reinterpret_cast<void*>(fragment.address), fragment.length};
            bytes += fragment.length;
        }
    }

    iovec parts[1 + kMostPerPiece];
    size_t count = 1;
    uint64_t bytes = 0;
};

void CmaCopier::try_permission() {
    Piece local, remote;
    read(local, remote);
}

size_t CmaCopier::copy_piece() {
    Piece local, remote;
    uint64_t offset = copied_;
    for (const Transfer& transfer : queue_) {
        if (!local.has_room_for(transfer.local_count) || !remote.has_room_for(transfer.remote_count)) break;
        local.add({transfer.local, transfer.local_count}, offset);
        remote.add({transfer.remote, transfer.remote_count}, std::exchange(offset, 0));
    }
    const size_t copied = read(local, remote);
    copied_ += copied;
    if (copied == 0) error_ = FI_EOPNOTSUPP; // the kernel will not copy every kind of mapping
    return copied;
}

Transfer* CmaCopier::take_finished() {
    if (!busy()) return nullptr;
    Transfer& transfer = queue_.front();
    const uint64_t length = transfer.size();
    if (error_ == 0 && copied_ < length) return nullptr;
    transfer.error = std::exchange(error_, 0);
    copied_ = transfer.error ? 0 : copied_ - length;
    return &queue_.pop_front();
}

// Gives how many of the peer's bytes it copied. Without the canary the connection goes back to frames for
// good, whatever the cause: if the peer has died, its socket says so.
size_t CmaCopier::read(Piece& local, Piece& remote) {
    if (!permitted_) return 0;
    uint64_t seen = 0;
    local.parts[0] = {&seen, sizeof seen};
    remote.parts[0] = {reinterpret_cast<void*>(canary_.address), sizeof seen};
    const ssize_t copied = process_vm_readv(pid_, local.parts, local.count, remote.parts, remote.count, 0);
    permitted_ = copied >= ssize_t{sizeof seen} && seen == canary_.value;
    return permitted_ ? copied - sizeof seen : 0;
}

void CmaCopier::abandon() {
    while (busy()) queue_.pop_front();
    copied_ = 0;
}

} // namespace ibx::shm
