#include "completion/wakeup.h"

#include <cassert>

namespace ibx {

Wakeup::Wakeup(std::span<const int> link_fds) {
    set_.add(event_.fd());
    for (const int fd : link_fds) set_.add(fd);
}

void Wakeup::arm() {
    if (signalled_ && yet_to_wake_ == 0) {
        event_.clear();
        signalled_ = false;
    }
    armed_ = true;
}

int Wakeup::export_armed_fd() {
    arm();
    return export_fd();
}

void Wakeup::signal_sleepers() {
    event_.signal();
    armed_ = false;
    signalled_ = true;
    ++signal_count_;
    yet_to_wake_ += std::exchange(sleepers_, 0);
}

Wakeup::Ticket Wakeup::fall_asleep() {
    arm();
    ++sleepers_;
    return signal_count_;
}

void Wakeup::wake(Ticket ticket) {
    if (ticket != signal_count_) {
        assert(yet_to_wake_ > 0 && signalled_);
        --yet_to_wake_;
        return;
    }
    assert(sleepers_ > 0);
    if (--sleepers_ == 0 && !exported_) armed_ = false;
}

} // namespace ibx
