#pragma once

#include <rdma/fi_eq.h>

#include <deque>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "support/handles.h"

namespace ibx {

using InfoHandle = Handle<fi_info, fi_freeinfo>;

// Connection events. It has its own lock, because it serves many domains.
class EventQueue {
public:
    struct Event {
        uint32_t type = 0;
        fid* subject = nullptr; // null for the application's own events
        InfoHandle info;
        std::vector<std::byte> data;
        int error = 0;
        std::string reason;
        void* context = nullptr; // of an error that is not the subject's own
        uint64_t index = 0;
    };

    void push(Event event);

    // Shows the first event, or null, to `reader`, which returns whether it has consumed it.
    void read(auto reader) {
        const std::lock_guard lock(mutex_);
        if (!reader(events_.empty() ? nullptr : &events_.front())) return;
        events_.pop_front();
        if (events_.empty()) bell_.clear();
    }

    // Drops the events of an object that is closing, showing each to `last_look` first.
    void forget(const fid* subject, void (*last_look)(const Event&) = nullptr);

    int fd() const { return bell_.fd(); } // readable while there is an event

private:
    std::mutex mutex_;
    std::deque<Event> events_;
    Bell bell_;
};

} // namespace ibx
