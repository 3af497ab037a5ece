#pragma once

#include <shared_mutex>

// libibverbs and librdmacm have locks of their own, and no fork handlers. A child that was forked while one
// of ibx's threads held such a lock would hang on it.
namespace ibx::verbs {

// Held around each call that takes one of those locks. A fork waits for all holders, but for a second at
// most.
class ForkGuard {
public:
    ForkGuard() noexcept;

    // Throws Failure in a child whose fork could not wait long enough.
    static void require_clean_fork();

private:
    std::shared_lock<std::shared_timed_mutex> held_;
};

} // namespace ibx::verbs
