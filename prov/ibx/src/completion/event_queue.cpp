#include "completion/event_queue.h"

#include <cassert>

namespace ibx {

void EventQueue::push(Event event) {
    std::list<Queued> node(1); // all that can fail comes before the queue changes
    const std::lock_guard lock(mutex_);
    std::list<Queued>& own = by_subject_[event.subject];
    node.front().event = std::move(event);
    order_.push_back(node.front());
    own.splice(own.end(), node);
    event_.signal();
}

void EventQueue::drop_first() {
    const auto own = by_subject_.find(order_.front().event.subject);
    assert(own != by_subject_.end() && &own->second.front() == &order_.front());
    own->second.pop_front();
    if (own->second.empty()) by_subject_.erase(own);
    if (order_.empty()) event_.clear();
}

void EventQueue::forget(const fid* subject, void (*on_drop)(const Event&)) {
    const std::lock_guard lock(mutex_);
    const auto own = by_subject_.find(subject);
    if (own == by_subject_.end()) return;
    for (const Queued& queued : own->second) {
        if (on_drop) on_drop(queued.event);
    }
    by_subject_.erase(own);
    if (order_.empty()) event_.clear();
}

} // namespace ibx
