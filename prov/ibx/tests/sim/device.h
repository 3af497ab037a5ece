// Adapters, their addresses and their asynchronous events.
#pragma once

#include <infiniband/verbs.h>
#include <netinet/in.h>

#include "sim/world.h"

namespace ibx::sim {

constexpr int kMostAdapters = 250;
constexpr uint8_t kPort = 1;
constexpr uint32_t kMtu = 4096;

struct Adapter;

// One opening of an adapter. It hears the events of its own objects, and those of the port.
struct Context : ibv_context {
    explicit Context(Adapter& opened);
    ~Context();

    void raise(ibv_event_type type, void* element = nullptr);
    // Before an object is destroyed.
    void forget_events_of(const void* element);

    Adapter& adapter;
    std::list<Context*>::iterator place;
    EventQueue<ibv_async_event> events;
    size_t users = 0;
    int queue_pairs = 0;
    bool dead = false; // its adapter was removed, and may be back
};

struct Adapter : ibv_device {
    explicit Adapter(int position);
    // Takes on the configured personality and port, with no fault and no event.
    void reset();
    bool reachable() const { return cable_connected && port_up && !removed; }
    bool reaches(const Adapter& other) const {
        return reachable() && other.reachable() && shape.segment == other.shape.segment;
    }
    bool is_roce() const { return shape.ethernet && !is_iwarp(); }
    bool is_infiniband() const { return !shape.ethernet && !is_iwarp(); }
    bool has_ip() const { return !shape.no_ip; }
    uint16_t lid() const { return is_infiniband() ? assigned_lid : 0; }
    void raise(ibv_event_type type);
    Context& cm_context() { return cm_contexts.back(); }
    // Takes the next free time of both ports for so many bytes, and says when they will have arrived.
    Span book_transfer_to(Adapter& receiver, size_t size);

    int index;
    PortShape shape;
    sockaddr_in ipv4{};
    sockaddr_in ipv4_mask{};
    sockaddr_in6 ipv6{};
    sockaddr_in6 ipv6_mask{};
    sockaddr_in child_ipv4{}; // of no family if there is no child interface
    std::string child_interface;
    std::vector<ibv_gid_entry> gids;
    uint16_t assigned_lid = 0;
    bool refuses_queue_pairs = false;
    bool cable_connected = true;
    bool port_up = true;
    bool removed = false;
    uint64_t bytes_moved = 0;
    Span sending_until{};
    Span receiving_until{};
    std::list<Context*> contexts;
    std::list<Context> cm_contexts; // librdmacm's own: one more each time that the adapter is restored
};

inline Context& context_of(ibv_context* context) { return *static_cast<Context*>(context); }
inline Adapter& adapter_of(ibv_context* context) { return context_of(context).adapter; }
Adapter& adapter_at(int index);
// The adapters that are configured and have not been removed.
std::vector<Adapter*> adapters();
void reset_adapters();

// The error that a call which creates something is to fail with, or 0.
int creation_error(std::string_view call, ibv_context* context);

} // namespace ibx::sim
