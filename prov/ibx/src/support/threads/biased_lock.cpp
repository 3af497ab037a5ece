#include "support/threads/biased_lock.h"

#include <cassert>

#include "support/runtime.h"

namespace ibx {

BiasedLock::BiasedLock(bool biased) : biased_(biased && can_fence_all_threads()) { mutex_needed_ = !biased_; }

// The lock may have been joined to another while this thread waited.
std::timed_mutex* BiasedLock::take_mutex(auto lock) {
    for (;;) {
        std::timed_mutex* mutex = mutex_.load(std::memory_order_relaxed);
        if (!lock(*mutex)) return nullptr;
        if (mutex == mutex_.load(std::memory_order_relaxed)) return mutex;
        mutex->unlock();
    }
}

std::timed_mutex* BiasedLock::take_mutex() {
    fork_mark_.refuse_if_inherited();
    return take_mutex([](std::timed_mutex& mutex) {
        mutex.lock();
        return true;
    });
}

void BiasedLock::lock_mutex() {
    owner_inside_.store(false, std::memory_order_release);
    waiting_for_owner_.end();
    take_mutex();
    owner_has_mutex_ = true;
}

void BiasedLock::unlock_mutex() noexcept {
    owner_has_mutex_ = false;
    mutex_.load(std::memory_order_relaxed)->unlock();
}

bool BiasedLock::bar_owner() noexcept {
    if (biased_) mutex_needed_.store(true);
    return biased_;
}

void BiasedLock::admit_owner() noexcept {
    if (biased_) mutex_needed_.store(false, std::memory_order_release);
}

void BiasedLock::join(BiasedLock& other) noexcept {
    assert(needs_mutex() && other.needs_mutex());
    biased_ = other.biased_ = false;
    mutex_.store(other.mutex_.load(std::memory_order_relaxed), std::memory_order_relaxed);
}

BiasedLock::AnyThread::AnyThread(BiasedLock& lock) : lock_(lock), mutex_(lock.take_mutex()) {
    if (!lock.bar_owner()) return;
    fence_all_threads();
    wait_until_clear(lock.owner_inside_, lock.waiting_for_owner_);
}

BiasedLock::AnyThread::AnyThread(BiasedLock& lock, std::chrono::milliseconds patience) : lock_(lock) {
    const auto deadline = std::chrono::steady_clock::now() + patience;
    mutex_ = lock.take_mutex(
        [&](std::timed_mutex& mutex) { return mutex.try_lock_until(lock_deadline(patience)); });
    if (!mutex_ || !lock.bar_owner()) return;
    fence_all_threads();
    if (!wait_until_clear(lock.owner_inside_, lock.waiting_for_owner_, deadline)) leave();
}

BiasedLock::AnyThread::~AnyThread() {
    if (mutex_) leave();
}

void BiasedLock::AnyThread::leave() {
    lock_.admit_owner();
    std::exchange(mutex_, nullptr)->unlock();
}

void BiasedLock::Several::add(BiasedLock& lock) {
    assert(count_ < kMost);
    if (lock.mutex_.load(std::memory_order_relaxed) != &lock.own_mutex_) return;
    lock.take_mutex();
    locks_[count_++] = &lock;
    must_fence_ |= lock.bar_owner();
}

void BiasedLock::Several::wait_for_owners() noexcept {
    if (!must_fence_) return;
    fence_all_threads();
    for (BiasedLock* lock : std::span(locks_).first(count_)) {
        if (lock->biased_) wait_until_clear(lock->owner_inside_, lock->waiting_for_owner_);
    }
}

BiasedLock::Several::~Several() {
    // First all of these, since a lock that was joined meanwhile is free as soon as the other's mutex is.
    for (BiasedLock* lock : std::span(locks_).first(count_)) lock->admit_owner();
    for (BiasedLock* lock : std::span(locks_).first(count_)) lock->own_mutex_.unlock();
}

} // namespace ibx
