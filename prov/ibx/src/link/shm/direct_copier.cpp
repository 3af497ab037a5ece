#include "link/shm/direct_copier.h"

#include <rdma/fi_errno.h>
#include <sys/syscall.h>

#include <algorithm>
#include <cerrno>
#include <filesystem>
#include <fstream>
#include <thread>

#include "support/log.h"

namespace ibx::shm {
namespace {

using namespace std::chrono_literals;

// Long enough to hide the system call, short enough not to hold up other peers.
constexpr uint64_t kPieceBytes = 512 << 10;

// The kernel hands pids out in turn, and takes far longer than this to come round to one again.
constexpr Duration kPidStaysUnused = 1ms;

// A piece takes well under a millisecond, unless it has to wait for a page.
constexpr Duration kLongestWrite = 1s;

static_assert(kMaxFragments <= DirectCopier::kMostPerPiece);

uint64_t length_of(const Transfer& transfer) {
    uint64_t length = 0;
    for (const Fragment& fragment : std::span(transfer.local, transfer.local_count))
        length += fragment.length;
    return length;
}

// A thread that is stopped has left the call, though its registers may still name it.
bool is_blocked_in_a_write(pid_t pid) noexcept try {
    for (const auto& thread : std::filesystem::directory_iterator(concat("/proc/", pid, "/task"))) {
        std::string status;
        long call = -1;
        std::getline(std::ifstream(thread.path() / "stat"), status);
        std::ifstream(thread.path() / "syscall") >> call;
        const char state = status.empty() ? '?' : status.at(status.rfind(')') + 2);
        if (call == SYS_process_vm_writev && (state == 'D' || state == 'S')) return true;
    }
    return false;
} catch (const std::exception&) {
    return false;
}

} // namespace

// One side's memory in a system call.
struct DirectCopier::Piece {
    bool has_room_for(size_t fragments) const {
        return bytes < kPieceBytes && count + fragments <= kMostPerPiece;
    }

    void add(std::span<const Fragment> fragments, uint64_t offset) {
        Fragment range[kMaxFragments];
        for (const Fragment& fragment : select_range(fragments, offset, kPieceBytes - bytes, range)) {
            parts[count++] = {reinterpret_cast<void*>(fragment.address), fragment.length};
            bytes += fragment.length;
        }
    }

    iovec parts[kMostPerPiece];
    size_t count = 0;
    uint64_t bytes = 0;
};

bool DirectCopier::try_permission() {
    std::byte sink;
    const iovec local{&sink, 1}, nowhere{nullptr, 1};
    if (permitted() && process_vm_readv(pid_, &local, 1, &nowhere, 1, 0) < 0 && errno != EFAULT)
        permitted_ = false;
    return permitted();
}

void DirectCopier::copy_piece() {
    const Transfer::Direction direction = queue_.front().direction;
    Piece local, remote;
    uint64_t offset = copied_;
    for (const Transfer& transfer : queue_) {
        if (transfer.direction != direction || !local.has_room_for(transfer.local_count) ||
            !remote.has_room_for(transfer.remote_count)) {
            break;
        }
        local.add({transfer.local, transfer.local_count}, offset);
        remote.add({transfer.remote, transfer.remote_count}, std::exchange(offset, 0));
    }
    error_ = !permitted()                             ? FI_EOPNOTSUPP
             : direction == Transfer::Direction::read ? read(local, remote)
                                                      : write(local, remote);
}

Transfer* DirectCopier::take_finished() {
    if (!busy()) return nullptr;
    Transfer& transfer = queue_.front();
    const uint64_t length = length_of(transfer);
    if (error_ == 0 && copied_ < length) return nullptr;
    transfer.error = std::exchange(error_, 0);
    copied_ = transfer.error ? 0 : copied_ - length;
    return &queue_.pop_front();
}

int DirectCopier::read(const Piece& local, const Piece& remote) {
    const int error =
        account_for(process_vm_readv(pid_, local.parts, local.count, remote.parts, remote.count, 0));
    return peer_is_there() ? error : FI_ECONNRESET;
}

// Either this sees that the peer has closed, or the peer sees `writing`.
int DirectCopier::write(const Piece& local, const Piece& remote) {
    iovec* const targets = outbound_.write_targets;
    std::copy_n(remote.parts, remote.count, targets);
    outbound_.ring.writing.store(1);
    const int error =
        peer_is_there()
            ? account_for(process_vm_writev(pid_, local.parts, local.count, targets, remote.count, 0))
            : FI_ECONNRESET;
    outbound_.ring.writing.store(0, std::memory_order_release);
    return error;
}

int DirectCopier::account_for(ssize_t copied) {
    if (copied > 0) {
        copied_ += copied;
        return 0;
    }
    if (copied == 0 || errno == ESRCH) return FI_ECONNRESET;
    // The kernel will not copy every kind of mapping. For a denial, a seccomp filter may give any code.
    if (errno != EFAULT) permitted_ = false;
    return FI_EOPNOTSUPP;
}

// A peer that has closed may have reused its buffer, and the pid of a dead one may be another's.
bool DirectCopier::peer_is_there() {
    if (outbound_.ring.attention.load() == Attention::closed) return false;
    const TimePoint time = now();
    if (time - seen_alive_ < kPidStaysUnused) return true;
    if (socket_.hung_up()) return false;
    seen_alive_ = time;
    return true;
}

// A call that has yet to start now finds nothing to write, and one that has started cannot be stopped.
void DirectCopier::shut_peer_out() noexcept {
    if (!peer_is_writing()) return;
    std::fill_n(inbound_.write_targets, kMostWriteTargets, iovec{});
    TimePoint deadline = now() + kLongestWrite;
    for (unsigned naps = 1; peer_is_writing() && !socket_.hung_up() && now() < deadline; ++naps) {
        std::this_thread::sleep_for(naps < 100 ? 50us : 10ms);
        if (naps < 100 || !is_blocked_in_a_write(pid_)) continue;
        deadline = now() + kLongestWrite;
        if (naps != 200) continue;
        log::error(
            "closing waits for process ", pid_,
            ", which is stuck on its own memory while it writes a message here; let it go on, or end it");
    }
}

void DirectCopier::abandon() {
    while (busy()) queue_.pop_front();
    copied_ = 0;
}

} // namespace ibx::shm
