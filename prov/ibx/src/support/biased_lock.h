#pragma once

#include <atomic>
#include <mutex>

#include "support/fork.h"

namespace ibx {

// A lock that costs its owner no locked instruction. The owner is whichever thread the application
// lets in, one at a time; a visitor pays for both with membarrier(). Unbiased, it is a plain mutex.
class BiasedLock {
public:
    explicit BiasedLock(bool biased);

    // Throws Failure in a forked child.
    class Owner {
    public:
        [[gnu::always_inline]] explicit Owner(BiasedLock& lock) : lock_(lock) {
            lock.owner_inside_.store(true, std::memory_order_relaxed);
            std::atomic_signal_fence(std::memory_order_seq_cst);
            if (lock.mutex_needed_.load(std::memory_order_acquire)) [[unlikely]]
                lock.step_back_and_queue();
        }
        Owner(const Owner&) = delete;
        [[gnu::always_inline]] ~Owner() {
            if (lock_.owner_has_mutex_) [[unlikely]] {
                lock_.give_up_mutex();
            } else {
                lock_.owner_inside_.store(false, std::memory_order_release);
            }
        }

    private:
        BiasedLock& lock_;
    };

    // For any thread at any time. Throws Failure in a forked child.
    class Visitor {
    public:
        explicit Visitor(BiasedLock& lock);
        Visitor(const Visitor&) = delete;
        ~Visitor();

    private:
        BiasedLock& lock_;
    };

private:
    [[gnu::cold]] void step_back_and_queue();
    [[gnu::cold]] void give_up_mutex() noexcept;

    std::atomic<bool> owner_inside_ = false;
    std::atomic<bool> mutex_needed_;
    bool owner_has_mutex_ = false;
    const bool biased_;
    std::mutex mutex_;
    ForkMark fork_mark_{&mutex_needed_};
};

} // namespace ibx
