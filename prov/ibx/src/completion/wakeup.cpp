#include "completion/wakeup.h"

#include <algorithm>
#include <cassert>

namespace ibx {

Wakeup::Wakeup(std::span<const int> link_fds) {
    set_.add(event_.fd());
    watch(link_fds);
}

void Wakeup::watch(std::span<const int> link_fds) {
    link_fds_.reserve(link_fds_.size() + link_fds.size());
    for (const int fd : link_fds) {
        if (std::ranges::count(link_fds_, fd) > 0) continue;
        set_.add(fd);
        link_fds_.push_back(fd);
        signal();
    }
    std::erase_if(link_fds_, [&](int fd) {
        const bool is_stale = std::ranges::count(link_fds, fd) == 0;
        if (is_stale) set_.remove(fd);
        return is_stale;
    });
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
