// Adapters, their addresses and their asynchronous events.
#pragma once

#include <infiniband/verbs.h>
#include <netinet/in.h>

#include "sim/world.h"

namespace ibx::sim {

constexpr int kMostAdapters = 250;
constexpr uint8_t kPort = 1;

struct Adapter : ibv_context {
    explicit Adapter(int position);
    // Takes on the configured personality, with no fault and no event.
    void reset();
    bool reachable() const { return cable_connected && port_up && !removed; }
    void raise(ibv_event_type type, void* element = nullptr);
    // Before an object is destroyed.
    void forget_events_of(const void* element);

    int index;
    ibv_device identity{};
    sockaddr_in ipv4{};
    sockaddr_in6 ipv6{};
    EventQueue<ibv_async_event> events;
    bool cable_connected = true;
    bool port_up = true;
    bool removed = false;
};

inline Adapter& adapter_of(ibv_context* context) { return *static_cast<Adapter*>(context); }
Adapter& adapter_at(int index);
// The adapters that are configured and have not been removed.
std::vector<Adapter*> adapters();
void reset_adapters();

// The error that a call which creates something is to fail with, or 0.
int creation_error(std::string_view call, ibv_context* context);

} // namespace ibx::sim
