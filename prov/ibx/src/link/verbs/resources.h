#pragma once

#include "link/verbs/adapter_events.h"
#include "link/verbs/agenda.h"
#include "link/verbs/receive_queue.h"
#include "link/verbs/send_queue.h"

namespace ibx::verbs {

// All that the connections of one link share. The order of the members is the order of their lifetimes.
struct Resources {
    Resources(const Port& port, const Settings& link_settings);

    // Wakes a sleeper for something that no completion announces.
    void wake() noexcept {
        if (std::exchange(armed, false)) wake_bell.ring();
    }

    const Settings settings;
    Adapter adapter;
    const bool strict; // each credit is backed by a buffer of the connection's own
    const unsigned window;

    RegistrationCache cache;
    CompletionQueue completions;
    SendPath send_path;
    Registration scratch_registration;
    Scratch scratch;
    BufferPool receive_buffers;
    std::optional<SharedReceives> shared_receives;

    EventChannel channel;
    Bell wake_bell;
    Bell service_bell;
    AdapterEvents adapter_events;

    QueuePairTable queue_pairs;
    Agenda agenda;
    EventBatch events;
    bool armed = false;
    bool port_down = false;
    const char* breakdown = nullptr; // why the link can carry nothing any more

    struct {
        uint64_t completions, noops, probes, credit_waits, slot_waits, budget_waits, buffer_waits;
    } counts{};
};

} // namespace ibx::verbs
