#pragma once

#include <array>
#include <atomic>
#include <cassert>
#include <mutex>

#include "support/threads/fork.h"
#include "support/threads/membarrier.h"

// Lets an application's threads through one at a time, where it has not promised to do that itself.
namespace ibx {

// A mutex that favours a thread which has it to itself. That thread passes with no locked instruction, and
// another that comes ends the favour with a membarrier().
class Turnstile {
    // A thread may still write its flag after it has lost the favour, so each has its own for good.
    struct Seat {
        const void* thread = nullptr;
        std::atomic<bool> inside = false;
    };

public:
    // The favoured thread's way in. If it converts to false, the caller is not inside, and uses Held.
    class Favoured {
    public:
        [[gnu::always_inline]] explicit Favoured(Turnstile& turnstile) {
            Seat* seat = turnstile.favoured_.load(std::memory_order_acquire);
            if (seat->thread != this_thread()) [[unlikely]]
                return;
            assert(!seat->inside.load(std::memory_order_acquire));
            seat->inside.store(true, std::memory_order_relaxed);
            std::atomic_signal_fence(std::memory_order_seq_cst);
            if (turnstile.favoured_.load(std::memory_order_acquire) == seat) [[likely]] {
                seat_ = seat;
            } else {
                seat->inside.store(false, std::memory_order_release);
            }
        }
        Favoured(const Favoured&) = delete;
        [[gnu::always_inline]] ~Favoured() {
            if (seat_) seat_->inside.store(false, std::memory_order_release);
        }

        [[gnu::always_inline]] explicit operator bool() const { return seat_ != nullptr; }

    private:
        Seat* seat_ = nullptr;
    };

    // For any thread. In a forked child it waits for nobody, since the worker's lock refuses every call
    // there.
    class Held {
    public:
        explicit Held(Turnstile& turnstile) noexcept;
        // It is false if another thread is inside.
        Held(Turnstile& turnstile, std::try_to_lock_t) noexcept;

        explicit operator bool() const { return favoured_ || locked_; }

    private:
        const Favoured favoured_;
        std::unique_lock<std::mutex> locked_;
    };

    // Whether another thread was the last to pass. Asking does not slow that thread down.
    bool is_used_elsewhere() const {
        const void* const last = last_.load(std::memory_order_relaxed);
        return last && last != this_thread();
    }

private:
    // Winning the favour back takes so many passes in a row that the membarrier() is lost among them. Each
    // loss doubles that, or a thread that spins would make every call of an occasional one pay for it.
    static constexpr unsigned kFewestPassesForFavour = 1024;
    static constexpr unsigned kMostPassesForFavour = 1 << 24;
    static constexpr size_t kCacheLine = 64;

    static const void* this_thread() { return __builtin_thread_pointer(); }
    void pass_with_mutex() noexcept;

    // Other threads read these two, so they have a cache line that passing does not write.
    [[maybe_unused]] std::byte before_[kCacheLine];
    std::atomic<Seat*> favoured_ = &nobody_;
    std::atomic<const void*> last_ = nullptr;
    [[maybe_unused]] std::byte after_[kCacheLine];

    std::mutex mutex_;
    const bool can_fence_ = can_fence_all_threads();
    unsigned passes_in_a_row_ = 0;
    unsigned passes_for_favour_ = kFewestPassesForFavour / 2; // before the first loss
    Seat nobody_;
    std::array<Seat, 32> seats_; // threads that find them all taken keep to the mutex
    ForkMark fork_mark_;
};

} // namespace ibx
