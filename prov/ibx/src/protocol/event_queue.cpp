#include "protocol/event_queue.h"

namespace ibx {

void EventQueue::push(Event event) {
    const std::lock_guard lock(mutex_);
    events_.push_back(std::move(event));
    bell_.ring();
}

void EventQueue::forget(const fid* subject, void (*last_look)(const Event&)) {
    const std::lock_guard lock(mutex_);
    std::erase_if(events_, [&](const Event& event) {
        if (event.subject == subject && last_look) last_look(event);
        return event.subject == subject;
    });
    if (events_.empty()) bell_.clear();
}

} // namespace ibx
