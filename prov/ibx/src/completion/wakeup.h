#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "support/handles.h"

namespace ibx {

// The descriptor that a queue's or a counter's waiters sleep on. It covers the links, and has an eventfd of
// its own, so that another thread's progress cannot swallow the wake-up. Its worker's lock guards it.
class Wakeup {
public:
    using Ticket = uint64_t;

    explicit Wakeup(std::span<const int> link_fds);

    int fd() const { return set_.fd(); }

    // These are its links from now on. If that is a change, its sleepers wake to arm them.
    void watch(std::span<const int> link_fds);
    void also_watch(const EventFd& event) const { set_.add(event.fd()); }

    // For the application's own poll, whose sleepers cannot be counted.
    int export_fd() {
        exported_ = true;
        return fd();
    }

    // The same for a wait set, on which a thread may be asleep already.
    int export_armed_fd();

    // From here on, signal() makes fd() readable.
    void arm();
    void signal() {
        if (armed_) signal_sleepers();
    }

    // Signals now, and keeps the application from its next sleep, in case it was not yet asleep.
    void signal_and_remember() {
        remembered_ = true;
        signal();
    }
    bool take_remembered_signal() { return std::exchange(remembered_, false); }

    // A thread calls these before and after it sleeps. The eventfd stays readable until every thread that was
    // asleep at a signal has woken, so that one which arms it again cannot take the signal from the others.
    Ticket fall_asleep();
    void wake(Ticket ticket);

private:
    void signal_sleepers();

    EventFd event_;
    FdSet set_;
    std::vector<int> link_fds_;
    bool armed_ = false;
    bool signalled_ = false;
    bool exported_ = false;
    bool remembered_ = false;
    Ticket signal_count_ = 0;
    unsigned sleepers_ = 0;    // threads that fell asleep after the last signal
    unsigned yet_to_wake_ = 0; // and before it
};

} // namespace ibx
