#pragma once

#include <unordered_map>

#include "link/drivers.h"
#include "protocol/address_table.h"
#include "protocol/completion_queue.h"
#include "protocol/counter.h"
#include "protocol/event_queue.h"
#include "protocol/matching.h"
#include "protocol/peer.h"

namespace ibx {

class Engine;
class SharedReceives;

// The order that an endpoint promises beyond send-after-send and the atomic orders.
enum class Ordering : uint8_t {
    basic,
    after_rma,   // anything waits for earlier RMA
    after_sends, // and RMA goes by frames, behind earlier messages
};

struct Inbox {
    PostedReceives posted;
    UnexpectedMessages unexpected;
};

struct Counters {
    Counter* send = nullptr;
    Counter* receive = nullptr;
    Counter* write = nullptr;
    Counter* read = nullptr;
    Counter* remote_write = nullptr;
    Counter* remote_read = nullptr;
};

struct EndpointCounts {
    uint64_t frames[4]; // by LinkKind, of connections that have closed
    uint64_t eager_sends, rendezvous_sends, copied_bytes, direct_bytes;
    uint64_t one_sided_ops, served_rma_ops, served_atomics;
    uint64_t queued_ops, refused_ops, connections, connect_retries, peers_lost;
};

// The protocol's state for one endpoint. FI_EP_MSG is the same as FI_EP_RDM with one explicit peer.
struct Endpoint : Hook<> {
    Endpoint(Engine& domain_engine, bool is_connected_type);
    ~Endpoint();

    // The first step of closing: receives are dropped, and whatever ends from now on ends silently.
    void stop_reporting() noexcept;

    Peer* known_route(fi_addr_t address) const {
        address &= route_mask;
        return address < routes.size() ? routes[address] : nullptr;
    }
    Inbox& inbox(bool tagged) { return inboxes[tagged]; }

    Engine& engine;
    std::vector<Peer*> routes;  // by fi_addr_t, filled on first use
    const fi_addr_t route_mask; // 0 for FI_EP_MSG, which ignores addresses
    CompletionQueue* transmit_queue = nullptr;
    CompletionQueue* receive_queue = nullptr;
    Counters counters;
    Inbox inboxes[2];
    EndpointCounts counts{};

    const bool connected_type;
    Ordering ordering = Ordering::basic;
    size_t queue_size = kDefaultQueueSize;
    size_t min_multi_receive = 64;
    bool ended = false; // the one connection of FI_EP_MSG is over
    bool closing = false;

    SharedReceives* shared_receives = nullptr;
    uint64_t shared_receive_flags = 0;

    List<Unexpected> claimed;
    List<Unexpected> spare_messages; // small records, kept for reuse
    size_t spare_count = 0;
    size_t unexpected_bytes = 0;
    size_t unexpected_injected = 0; // those of the bytes that came in payloads which no sender can keep
    size_t unexpected_count = 0;
    wire::Pressure pressure = wire::Pressure::none;
    bool warned_of_pressure = false;

    Address name;
    uint64_t incarnation;
    uint32_t hellos_sent = 0;
    const AddressTable* addresses = nullptr;
    std::optional<Listeners> listeners;
    bool accepting = false;
    List<Peer> peers; // owned
    std::unordered_map<Address, Peer*> peers_by_name;

    std::vector<std::byte> connection_data; // FI_EP_MSG: what its connect or accept carries
    EventQueue* events = nullptr;
    fid* handle = nullptr; // the subject of its events
};

} // namespace ibx
