#include "completion/wakeup.h"

namespace ibx {

Wakeup::Wakeup(std::span<const int> link_fds) {
    set_.add(event_.fd());
    for (const int fd : link_fds) set_.add(fd);
}

void Wakeup::arm() {
    if (rung_ && yet_to_wake_ == 0) {
        event_.clear();
        rung_ = false;
    }
    armed_ = true;
}

void Wakeup::signal_sleepers() {
    event_.signal();
    armed_ = false;
    rung_ = true;
    ++rings_;
    yet_to_wake_ += std::exchange(sleepers_, 0);
}

Wakeup::Ticket Wakeup::fall_asleep() {
    arm();
    ++sleepers_;
    return rings_;
}

void Wakeup::wake(Ticket ticket) {
    --(ticket == rings_ ? sleepers_ : yet_to_wake_);
    if (ticket == rings_ && sleepers_ == 0 && !exported_) armed_ = false;
}

} // namespace ibx
