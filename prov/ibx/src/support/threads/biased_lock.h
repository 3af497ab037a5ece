#pragma once

#include <atomic>
#include <chrono>
#include <mutex>

#include "support/threads/fork.h"

// The lock that guards a worker's state.
namespace ibx {

// A lock that costs its owner no locked instruction. The owner is whichever thread the application lets in,
// one at a time. Any other thread takes a mutex and calls membarrier(), which stands in for the fence that
// the owner leaves out. Unbiased, it is a plain mutex.
class BiasedLock {
public:
    explicit BiasedLock(bool biased);

    // Throws Failure in a forked child.
    class Owner {
    public:
        [[gnu::always_inline]] explicit Owner(BiasedLock& lock) : lock_(lock) {
            lock.announce_owner();
            if (lock.needs_mutex()) [[unlikely]]
                lock.lock_mutex();
        }
        Owner(const Owner&) = delete;
        [[gnu::always_inline]] ~Owner() {
            if (lock_.owner_has_mutex_) [[unlikely]] {
                lock_.unlock_mutex();
            } else {
                lock_.owner_inside_.store(false, std::memory_order_release);
            }
        }

    private:
        BiasedLock& lock_;
    };

    // The owner's fast path, which never takes the mutex. It makes no call, so the code around it need save
    // no register. If it converts to false, the lock is not held, and the caller uses Owner.
    class Bias {
    public:
        [[gnu::always_inline]] explicit Bias(BiasedLock& lock) : lock_(lock) { lock.announce_owner(); }
        Bias(const Bias&) = delete;
        [[gnu::always_inline]] ~Bias() { lock_.owner_inside_.store(false, std::memory_order_release); }

        [[gnu::always_inline]] explicit operator bool() const { return !lock_.needs_mutex(); }

    private:
        BiasedLock& lock_;
    };

    // For any thread at any time. Throws Failure in a forked child.
    class AnyThread {
    public:
        explicit AnyThread(BiasedLock& lock);
        // For a thread that has others to serve. It is false if the lock did not come free in time.
        AnyThread(BiasedLock& lock, std::chrono::milliseconds patience);
        AnyThread(const AnyThread&) = delete;
        ~AnyThread();

        explicit operator bool() const { return held_; }

    private:
        bool wait_for_owner(std::chrono::steady_clock::time_point deadline);
        void leave();

        BiasedLock& lock_;
        bool held_ = true;
    };

private:
    void announce_owner() {
        owner_inside_.store(true, std::memory_order_relaxed);
        std::atomic_signal_fence(std::memory_order_seq_cst);
    }
    bool needs_mutex() const { return mutex_needed_.load(std::memory_order_acquire); }
    [[gnu::cold]] void lock_mutex();
    [[gnu::cold]] void unlock_mutex() noexcept;

    std::atomic<bool> owner_inside_ = false;
    std::atomic<bool> mutex_needed_;
    bool owner_has_mutex_ = false;
    const bool biased_;
    std::timed_mutex mutex_;
    ForkMark fork_mark_{&mutex_needed_};
};

} // namespace ibx
