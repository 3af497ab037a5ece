#pragma once

#include "link/verbs/adapter.h"
#include "support/list.h"

namespace ibx::verbs {

// One link's share of its adapter's asynchronous events. All links on an adapter read the same
// descriptor, so whichever reads an event hands it to those that it concerns, and rings their bells.
class AdapterEvents : public Hook<> {
public:
    struct Notice {
        ibv_event_type type;
        uint32_t queue_pair; // if it is about one
    };

    AdapterEvents(const Adapter& adapter, const ibv_cq* queue, const Bell& bell);
    ~AdapterEvents();

    std::optional<Notice> next() noexcept;
    // The adapter may give a destroyed queue pair's number to the next one.
    void forget(uint32_t queue_pair) noexcept;
    int fd() const { return adapter_.context()->async_fd; }

private:
    std::optional<Notice> notice_of(const ibv_async_event& event) const;
    void offer(const ibv_async_event& event) noexcept;

    const Adapter& adapter_;
    const ibv_cq* queue_;
    const Bell& bell_;
    std::vector<Notice> inbox_;
};

} // namespace ibx::verbs
