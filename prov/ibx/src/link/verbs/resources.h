#pragma once

#include "link/verbs/agenda.h"
#include "link/verbs/cm.h"
#include "link/verbs/receive_queue.h"
#include "link/verbs/send_queue.h"
#include "link/verbs/timeouts.h"

namespace ibx::verbs {

// All that the connections of one link share. The order of the members is the order of their lifetimes.
struct Resources {
    Resources(std::shared_ptr<Adapter> shared_adapter, const Settings& link_settings);

    // Wakes a sleeper for something that no completion announces.
    void wake() noexcept {
        if (std::exchange(armed, false)) wake_event.signal();
    }

    // Moves all that the adapter has reported into the completion queue's backlog.
    void fetch_completions() noexcept;
    // An orphan is a completion whose queue pair is gone. It may hold a shared buffer.
    void settle_orphan(const ibv_wc& completion) noexcept;
    // Due before a queue pair is made, as that may get the same number.
    void settle_orphans() noexcept;

    const Settings settings;
    const std::shared_ptr<Adapter> adapter;
    const Timeouts timeouts;
    const bool strict; // each credit is backed by a buffer of the connection's own
    const unsigned window;

    Cq completions;
    SendPath send_path;
    Registration scratch_registration;
    Scratch scratch;
    BufferPool receive_buffers;
    std::optional<Srq> srq;

    const SharedChannel channel = std::make_shared<EventChannel>();
    EventFd wake_event;
    EventFd service_event;

    QueuePairTable queue_pairs;
    Agenda agenda;
    EventBatch events;
    bool armed = false;
    bool may_have_orphans = false;
    bool port_down = false;
    const char* breakdown = nullptr; // why the link can carry nothing any more

    struct {
        uint64_t completions, noops, probes, credit_waits, slot_waits, budget_waits, buffer_waits;
    } counts{};
};

} // namespace ibx::verbs
