#include "link/verbs/fork_guard.h"

#include <pthread.h>

#include <atomic>

#include "support/failure.h"
#include "support/runtime.h"

namespace ibx::verbs {
namespace {

// Some calls wait in the kernel for a minute, and a fork must not.
constexpr auto kLongestForkDelay = std::chrono::seconds(1);

std::atomic<pthread_t> lock_holder; // the forking thread that has the lock
bool forked_during_call = false;

std::shared_timed_mutex& library_calls();

void before_fork() {
    if (library_calls().try_lock_until(lock_deadline(kLongestForkDelay))) lock_holder = pthread_self();
}

void after_fork_in_parent() {
    if (lock_holder != pthread_self()) return;
    lock_holder = pthread_t{};
    library_calls().unlock();
}

// The lock records its writer's thread id, which differs in the child. So the child cannot unlock it, and
// makes a new one.
void after_fork_in_child() {
    forked_during_call |= lock_holder.exchange({}) != pthread_self();
    new (&library_calls()) std::shared_timed_mutex;
}

std::shared_timed_mutex& library_calls() {
    static std::shared_timed_mutex lock;
    [[maybe_unused]] static const int installed =
        pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child);
    return lock;
}

} // namespace

ForkGuard::ForkGuard() noexcept : held_(library_calls()) {}

void ForkGuard::require_clean_fork() {
    if (!forked_during_call) return;
    fail(FI_EOPNOTSUPP, "this process cannot use RDMA adapters, because it was forked while its parent was ",
         "blocked in librdmacm; call exec, fork again from the parent, or set FI_IBX_LINK=shm");
}

} // namespace ibx::verbs
