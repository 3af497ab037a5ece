#include "support/service.h"

#include <sys/epoll.h>

#include <algorithm>
#include <array>

#include "support/fork.h"

namespace ibx {

Service::Membership::Membership(Task& task, const FdSet& watched)
    : service_(per_process<Service>()), task_(task), watched_(watched) {
    service_.add(*this);
}

Service::Membership::~Membership() { service_.remove(*this); }

Service::Service() { watched_.add(newcomer_.fd()); }

void Service::add(Membership& member) {
    const std::lock_guard lock(mutex_);
    if (!running_) run_in_background(*this);
    running_ = true;
    members_.reserve(members_.size() + 1);
    watched_.add(member.watched_.fd(), &member);
    const auto goes_last = [](const Membership* other) { return other->task_.goes_last(); };
    members_.insert(
        goes_last(&member) ? members_.end() : std::find_if(members_.begin(), members_.end(), goes_last),
        &member);
    newcomer_.ring();
}

void Service::remove(Membership& member) noexcept {
    const std::lock_guard lock(mutex_);
    watched_.remove(member.watched_.fd());
    std::erase(members_, &member);
}

TimePoint Service::step() noexcept {
    const std::lock_guard lock(mutex_);
    std::array<epoll_event, 64> events;
    const int count = epoll_wait(fd(), events.data(), events.size(), 0);
    for (int i = 0; i < count; ++i) {
        if (auto* member = static_cast<Membership*>(events[i].data.ptr)) {
            member->signalled_ = true;
        } else {
            newcomer_.clear();
        }
    }

    const TimePoint start = now();
    TimePoint next = kNever;
    for (Membership* member : members_) {
        if (member->signalled_ || member->due_ <= start) {
            member->due_ = member->task_.serve(start, std::exchange(member->signalled_, false));
        }
        next = std::min(next, member->due_);
    }
    return next;
}

} // namespace ibx
