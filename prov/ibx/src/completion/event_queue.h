#pragma once

#include <rdma/fi_eq.h>

#include <list>
#include <mutex>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "support/handles.h"
#include "support/list.h"

namespace ibx {

using InfoHandle = Handle<fi_info, fi_freeinfo>;

// An event queue's contents, oldest first. It has its own lock, because it serves many domains.
class EventQueue {
public:
    struct Event {
        uint32_t type = 0;
        fid* subject = nullptr; // null for the application's own events
        InfoHandle info;
        std::vector<std::byte> data;
        int error = 0;
        std::string reason;
        std::optional<void*> context; // of an error, if it is not the subject's
        uint64_t index = 0;
    };

    void push(Event event);

    // Shows the first event, or null, to `reader`, which returns whether it has consumed it.
    void read(auto reader) {
        const std::lock_guard lock(mutex_);
        if (reader(order_.empty() ? nullptr : &order_.front().event)) drop_first();
    }

    // Drops the events of an object that is closing, showing each to `on_drop` first.
    void forget(const fid* subject, void (*on_drop)(const Event&) = nullptr);

    int fd() const { return event_.fd(); } // readable while there is an event

private:
    struct Queued : Hook<> {
        Event event;
    };

    void drop_first();

    std::mutex mutex_;
    List<Queued> order_;
    std::unordered_map<const fid*, std::list<Queued>> by_subject_; // owns them, so forget() walks no others
    EventFd event_;
};

} // namespace ibx
