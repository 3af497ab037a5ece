#include "support/threads/biased_lock.h"

#include <linux/membarrier.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "support/runtime.h"

namespace ibx {
namespace {

bool membarrier(membarrier_cmd command) { return syscall(SYS_membarrier, command, 0, 0) == 0; }

} // namespace

BiasedLock::BiasedLock(bool biased)
    : biased_(biased && membarrier(MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED)) {
    mutex_needed_ = !biased_;
}

void BiasedLock::lock_mutex() {
    owner_inside_.store(false, std::memory_order_release);
    fork_mark_.refuse_if_inherited();
    mutex_.lock();
    owner_has_mutex_ = true;
}

void BiasedLock::unlock_mutex() noexcept {
    owner_has_mutex_ = false;
    mutex_.unlock();
}

BiasedLock::AnyThread::AnyThread(BiasedLock& lock) : lock_(lock) {
    lock.fork_mark_.refuse_if_inherited();
    lock.mutex_.lock();
    wait_for_owner(std::chrono::steady_clock::time_point::max());
}

BiasedLock::AnyThread::AnyThread(BiasedLock& lock, std::chrono::milliseconds patience) : lock_(lock) {
    const auto deadline = std::chrono::steady_clock::now() + patience;
    held_ = lock.mutex_.try_lock_until(lock_deadline(patience));
    if (!held_ || wait_for_owner(deadline)) return;
    leave();
    held_ = false;
}

BiasedLock::AnyThread::~AnyThread() {
    if (held_) leave();
}

bool BiasedLock::AnyThread::wait_for_owner(std::chrono::steady_clock::time_point deadline) {
    if (!lock_.biased_) return true;
    lock_.mutex_needed_.store(true);
    membarrier(MEMBARRIER_CMD_PRIVATE_EXPEDITED);
    // The owner may need this very core to leave, so a long wait sleeps.
    constexpr int kSpins = 1000;
    for (int look = 0; lock_.owner_inside_.load(std::memory_order_acquire);
         look = std::min(look + 1, kSpins)) {
        if (look < kSpins) continue;
        if (std::chrono::steady_clock::now() >= deadline) return false;
        usleep(20);
    }
    return true;
}

void BiasedLock::AnyThread::leave() {
    if (lock_.biased_) lock_.mutex_needed_.store(false, std::memory_order_release);
    lock_.mutex_.unlock();
}

} // namespace ibx
