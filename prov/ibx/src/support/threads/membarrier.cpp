#include "support/threads/membarrier.h"

#include <linux/futex.h>
#include <linux/membarrier.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>

namespace ibx {
namespace {

bool membarrier(membarrier_cmd command) { return syscall(SYS_membarrier, command, 0, 0) == 0; }

} // namespace

bool can_fence_all_threads() noexcept { return membarrier(MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED); }

void fence_all_threads() noexcept { membarrier(MEMBARRIER_CMD_PRIVATE_EXPEDITED); }

void Spell::sleep() noexcept {
    constexpr timespec kLength{.tv_nsec = 20'000};
    is_asleep_ = 1;
    syscall(SYS_futex, &is_asleep_, FUTEX_WAIT_PRIVATE, 1, &kLength);
    is_asleep_ = 0;
}

void Spell::end() noexcept {
    if (is_asleep_.load(std::memory_order_relaxed) && is_asleep_.exchange(0))
        syscall(SYS_futex, &is_asleep_, FUTEX_WAKE_PRIVATE, 1);
}

bool wait_until_clear(const std::atomic<bool>& flag, Spell& spell,
                      std::chrono::steady_clock::time_point deadline) noexcept {
    // Its thread may need this very core to leave, so a long wait sleeps.
    constexpr int kSpins = 1000;
    for (int look = 0; flag.load(std::memory_order_acquire); look = std::min(look + 1, kSpins)) {
        if (look < kSpins) continue;
        if (std::chrono::steady_clock::now() >= deadline) return false;
        spell.sleep();
    }
    return true;
}

} // namespace ibx
