#pragma once

#include <cstdint>
#include <span>

#include "support/handles.h"

namespace ibx {

// The descriptor that a queue's or a counter's waiters sleep on. It covers the links, and has a bell of
// its own, so that another thread's progress cannot swallow the wake-up. Its owner's lock guards it.
class Wakeup {
public:
    using Ticket = uint64_t;

    explicit Wakeup(std::span<const int> link_fds);

    int fd() const { return set_.fd(); }

    // For the application's own poll, whose sleepers cannot be counted.
    int export_fd() {
        exported_ = true;
        return fd();
    }

    // From here on, ring() makes fd() readable.
    void arm();
    void ring() {
        if (armed_) ring_bell();
    }

    // Rings now, and keeps the application from its next sleep, in case it was not yet asleep.
    void leave_word() {
        word_left_ = true;
        ring();
    }
    bool take_word() { return std::exchange(word_left_, false); }

    // A bell stays rung until all who slept through it have woken.
    Ticket fall_asleep();
    void wake(Ticket ticket);

private:
    void ring_bell();

    Bell bell_;
    FdSet set_;
    bool armed_ = false;
    bool rung_ = false;
    bool exported_ = false;
    bool word_left_ = false;
    Ticket rings_ = 0;
    unsigned sleepers_ = 0;
    unsigned yet_to_wake_ = 0;
};

} // namespace ibx
