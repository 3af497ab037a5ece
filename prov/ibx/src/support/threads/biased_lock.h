#pragma once

#include <array>
#include <atomic>
#include <chrono>
#include <mutex>
#include <span>

#include "support/threads/fork.h"
#include "support/threads/membarrier.h"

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

        explicit operator bool() const { return mutex_ != nullptr; }

    private:
        void leave();

        BiasedLock& lock_;
        std::timed_mutex* mutex_;
    };

    // The same for several locks at the price of one membarrier(). They are held after wait_for_owners().
    class Several {
    public:
        static constexpr size_t kMost = 64;

        Several() = default;
        Several(const Several&) = delete;
        ~Several();

        // Of locks that are joined, add all. Nobody else may join any meanwhile.
        void add(BiasedLock& lock);
        void wait_for_owners() noexcept;

    private:
        std::array<BiasedLock*, kMost> locks_;
        size_t count_ = 0;
        bool must_fence_ = false;
    };

    // From now on the two are one plain mutex, which is the other's. The caller holds both, as Several.
    void join(BiasedLock& other) noexcept;
    bool is_one_with(const BiasedLock& other) const {
        return mutex_.load(std::memory_order_relaxed) == other.mutex_.load(std::memory_order_relaxed);
    }

private:
    void announce_owner() {
        owner_inside_.store(true, std::memory_order_relaxed);
        std::atomic_signal_fence(std::memory_order_seq_cst);
    }
    bool needs_mutex() const { return mutex_needed_.load(std::memory_order_acquire); }
    std::timed_mutex* take_mutex(auto lock);
    std::timed_mutex* take_mutex();
    bool bar_owner() noexcept; // says whether the owner may be inside
    void admit_owner() noexcept;
    [[gnu::cold]] void lock_mutex();
    [[gnu::cold]] void unlock_mutex() noexcept;

    std::atomic<bool> owner_inside_ = false;
    std::atomic<bool> mutex_needed_;
    bool owner_has_mutex_ = false;
    bool biased_;
    Spell waiting_for_owner_;
    std::timed_mutex own_mutex_;
    std::atomic<std::timed_mutex*> mutex_ = &own_mutex_;
    ForkMark fork_mark_{&mutex_needed_};
};

} // namespace ibx
