#include "loop.h"

#include <sys/epoll.h>

namespace ibx::proxyd {
namespace {

constexpr unsigned kPollsPerRound = 256;
constexpr unsigned kControlEventsPerRound = 64;

} // namespace

Loop::Watch::Watch(Loop& loop, int fd, std::function<void()> on_readable)
    : loop_(loop), fd_(fd), on_readable_(std::move(on_readable)) {
    loop.control_.add(fd, this);
}

Loop::DrivenLink::DrivenLink(Loop& loop, std::unique_ptr<Link> link, Side side)
    : loop_(loop),
      link_(std::move(link)),
      service_watch_(loop, link_->service_fd(), [this] { service_due_ = link_->service(now()); }) {
    loop.sleep_.add(link_->wake_fd());
    side == Side::client ? loop.links_.push_front(*this) : loop.links_.push_back(*this);
}

// bench/proxy finds it by name in a profile.
[[gnu::noinline]] bool Loop::poll(Handler& handler) {
    bool anything = false;
    for (const DrivenLink& link : links_) {
        for (const LinkEvent& event : link->poll()) {
            if (event.connection->owner) handler.on_event(event);
            anything = true;
        }
    }
    if (anything) idle_since_ = kNever;
    return anything;
}

TimePoint Loop::attend(Handler& handler) {
    // One at a time, because each may close descriptors that are ready too.
    epoll_event ready;
    for (unsigned i = 0; i < kControlEventsPerRound && epoll_wait(control_.fd(), &ready, 1, 0) == 1; ++i) {
        const std::function<void()> on_readable = static_cast<Watch*>(ready.data.ptr)->on_readable_;
        on_readable();
    }
    const TimePoint time = now();
    TimePoint next = handler.tidy(time);
    for (DrivenLink& link : links_) {
        if (link.service_due_ <= time) link.service_due_ = link->service(time);
        link.service_due_ = std::min(link.service_due_, time + std::chrono::seconds(1));
        next = std::min(next, link.service_due_);
    }
    return next;
}

// False if the round ends first.
bool Loop::poll_until_idle(Handler& handler) {
    for (unsigned i = 0; i < kPollsPerRound; ++i) {
        if (poll(handler)) continue;
        const TimePoint time = now();
        idle_since_ = std::min(idle_since_, time);
        if (time - idle_since_ >= spin_) return true;
    }
    return false;
}

void Loop::run(Handler& handler) {
    while (!stopped_) {
        const bool idle = poll_until_idle(handler);
        const TimePoint next = attend(handler);
        if (!idle || stopped_) continue;
        for (const DrivenLink& link : links_) link->arm();
        if (!poll(handler)) wait_readable(sleep_.fd(), next);
    }
}

} // namespace ibx::proxyd
