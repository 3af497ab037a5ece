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
    const std::lock_guard lock(service_.mutex_);
    if (!service_.running_)
        run_in_background(service_.watched_.fd(), [&loop = service_] { return loop.step(); });
    service_.running_ = true;
    timer_.emplace(service_.timers_, *this).set(TimePoint());
    try {
        service_.watched_.add(watched.fd(), this);
    } catch (...) {
        timer_.reset(); // while the lock is still held
        throw;
    }
    service_.member_added_.signal();
}

Service::Membership::~Membership() {
    const std::lock_guard lock(service_.mutex_);
    service_.watched_.remove(watched_.fd());
    timer_.reset();
}

Service::Service() { watched_.add(member_added_.fd()); }

TimePoint Service::step() noexcept {
    const std::lock_guard lock(mutex_);
    List<Membership> first;
    List<Membership> last;
    const auto enlist = [&](Membership& member) {
        member.timer_->set(kNever);
        List<Membership>& queue = member.task_.goes_last() ? last : first;
        queue.push_back(member);
    };
    watched_.for_each_ready([&](void* note) {
        if (!note) return member_added_.clear();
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
