#include "support/biased_lock.h"

#include <linux/membarrier.h>
#include <sys/syscall.h>
#include <unistd.h>

namespace ibx {
namespace {

bool membarrier(membarrier_cmd command) { return syscall(SYS_membarrier, command, 0, 0) == 0; }

} // namespace

BiasedLock::BiasedLock(bool biased)
    : biased_(biased && membarrier(MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED)) {
    mutex_needed_ = !biased_;
}

void BiasedLock::step_back_and_queue() {
    owner_inside_.store(false, std::memory_order_release);
    fork_mark_.refuse_if_inherited();
    mutex_.lock();
    owner_has_mutex_ = true;
}

void BiasedLock::give_up_mutex() noexcept {
    owner_has_mutex_ = false;
    mutex_.unlock();
}

BiasedLock::Visitor::Visitor(BiasedLock& lock) : lock_(lock) {
    lock.fork_mark_.refuse_if_inherited();
    lock.mutex_.lock();
    if (!lock.biased_) return;
    lock.mutex_needed_.store(true);
    membarrier(MEMBARRIER_CMD_PRIVATE_EXPEDITED);
    // The owner may need this very core to leave, so a long wait sleeps.
    constexpr int kSpins = 1000;
    for (int look = 0; lock.owner_inside_.load(std::memory_order_acquire); ++look) {
        if (look >= kSpins) usleep(20);
    }
}

BiasedLock::Visitor::~Visitor() {
    if (lock_.biased_) lock_.mutex_needed_.store(false, std::memory_order_release);
    lock_.mutex_.unlock();
}

} // namespace ibx
