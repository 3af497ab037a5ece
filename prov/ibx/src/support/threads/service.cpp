#include "support/threads/service.h"

#include <algorithm>

#include "support/threads/fork.h"

namespace ibx {
namespace {

constexpr Duration kShortestPause = std::chrono::milliseconds(1);
constexpr Duration kLongestPause = std::chrono::milliseconds(64);

} // namespace

Service::Membership::Membership(Task& task, const FdSet& watched)
    : service_(per_process<Service>()), task_(task), watched_(watched) {
    service_.add(*this);
}

Service::Membership::~Membership() { service_.remove(*this); }

Service::Service() { watched_.add(newcomer_.fd()); }

void Service::add(Membership& member) {
    const std::lock_guard lock(mutex_);
    if (!running_) run_in_background(watched_.fd(), [this] { return step(); });
    running_ = true;
    member.timer_.emplace(timers_, member).set(TimePoint());
    try {
        watched_.add(member.watched_.fd(), &member);
    } catch (...) {
        member.timer_.reset();
        throw;
    }
    newcomer_.signal();
}

void Service::remove(Membership& member) noexcept {
    const std::lock_guard lock(mutex_);
    watched_.remove(member.watched_.fd());
    member.timer_.reset();
}

TimePoint Service::step() noexcept {
    const std::lock_guard lock(mutex_);
    List<Membership> first;
    List<Membership> last;
    const auto enlist = [&](Membership& member) {
        member.timer_->set(kNever);
        (member.task_.goes_last() ? last : first).push_back(member);
    };
    watched_.for_each_ready([&](void* note) {
        if (!note) return newcomer_.clear();
        static_cast<Membership*>(note)->signalled_ = true;
        enlist(*static_cast<Membership*>(note));
    });
    const TimePoint start = now();
    while (Membership* member = timers_.due(start)) enlist(*member);

    for (List<Membership>* ready : {&first, &last}) {
        while (!ready->empty()) serve(ready->pop_front(), start);
    }
    return timers_.next_due();
}

void Service::serve(Membership& member, TimePoint start) noexcept {
    const TimePoint due = member.task_.serve(start, member.signalled_);
    const bool busy = due == Task::kBusy;
    const bool was_busy = member.pause_ > Duration::zero();
    if (busy != was_busy) watched_.mute(member.watched_.fd(), busy, &member);
    member.signalled_ &= busy;
    member.pause_ = busy ? std::clamp(2 * member.pause_, kShortestPause, kLongestPause) : Duration::zero();
    member.timer_->set(busy ? now() + member.pause_ : due);
}

} // namespace ibx
