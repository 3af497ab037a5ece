#include "support/threads/turnstile.h"

#include <algorithm>

namespace ibx {

Turnstile::Held::Held(Turnstile& turnstile) noexcept : favoured_(turnstile) {
    if (favoured_ || turnstile.fork_mark_.inherited()) return;
    locked_ = std::unique_lock(turnstile.mutex_);
    turnstile.pass_with_mutex();
}

Turnstile::Held::Held(Turnstile& turnstile, std::try_to_lock_t) noexcept : favoured_(turnstile) {
    if (favoured_ || turnstile.fork_mark_.inherited()) return;
    if (turnstile.favoured_.load(std::memory_order_acquire)->inside.load(std::memory_order_relaxed)) return;
    locked_ = std::unique_lock(turnstile.mutex_, std::try_to_lock);
    if (locked_) turnstile.pass_with_mutex();
}

void Turnstile::pass_with_mutex() noexcept {
    if (Seat* seat = favoured_.load(std::memory_order_relaxed); seat != &nobody_) {
        favoured_.store(&nobody_);
        fence_all_threads();
        wait_until_clear(seat->inside);
        passes_for_favour_ = std::min(2 * passes_for_favour_, kMostPassesForFavour);
    }
    const void* const before = last_.load(std::memory_order_relaxed);
    if (before != this_thread()) {
        last_.store(this_thread(), std::memory_order_relaxed);
        passes_in_a_row_ = before ? 0 : passes_for_favour_ - 1; // the very first thread has no rival yet
    }
    if (++passes_in_a_row_ != passes_for_favour_ || !can_fence_) return;

    const auto seat = std::ranges::find_if(
        seats_, [](const Seat& each) { return !each.thread || each.thread == this_thread(); });
    if (seat == seats_.end()) return;
    if (!seat->thread) seat->thread = this_thread();
    favoured_.store(&*seat, std::memory_order_release);
}

} // namespace ibx
