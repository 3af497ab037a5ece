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

bool Loop::poll(Handler& handler) {
    bool anything = false;
    for (const DrivenLink& link : links_) {
        for (const LinkEvent& event : link->poll()) {
            if (event.connection->owner) handler.on_event(event);
            anything = true;
        }
    }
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

void Loop::run(Handler& handler) {
    while (!stopped_) {
        const TimePoint next = attend(handler);
        bool busy = false;
        for (unsigned i = 0; i < kPollsPerRound; ++i) busy |= poll(handler);
        if (busy || stopped_) continue;
        for (const DrivenLink& link : links_) link->arm();
        if (!poll(handler)) wait_readable(sleep_.fd(), next);
    }
}

} // namespace ibx::proxyd
