#pragma once

#include <map>
#include <unordered_map>

#include "completion/address_table.h"
#include "completion/completion_queue.h"
#include "completion/counter.h"
#include "completion/event_queue.h"
#include "link/drivers.h"
#include "match/posted_receives.h"
#include "match/unexpected_messages.h"
#include "session/gate.h"
#include "session/peer.h"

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

struct Sharing;
struct Addressing;

// The protocol's state for one endpoint. FI_EP_MSG is the same as FI_EP_RDM with one explicit peer.
struct Endpoint : Hook<>, Hook<Sharing>, Hook<Addressing> {
    Endpoint(Engine& domain_engine, bool is_connected_type, const AuthKey& key = {});
    ~Endpoint();

    // The first step of closing: receives are dropped, and whatever ends from now on ends silently.
    void stop_reporting() noexcept;

    Peer* known_route(fi_addr_t address) const {
        address &= route_mask;
        return address < routes.size() ? routes[address] : nullptr;
    }
    Inbox& inbox(bool tagged) { return inboxes[tagged]; }

    // Whether CompletionQueue::kRoomKept operations can end with no entry lost.
    [[gnu::always_inline]] bool has_room_for_reports() const noexcept {
        return CompletionQueue::all_have_room() || make_room_for_reports();
    }
    [[gnu::cold]] bool make_room_for_reports() const noexcept;

    Engine& engine;
    std::vector<Peer*> routes;  // by fi_addr_t, filled on first use
    const fi_addr_t route_mask; // 0 for FI_EP_MSG, which ignores addresses
    CompletionQueue* transmit_queue = nullptr;
    CompletionQueue* receive_queue = nullptr;
    Counters counters;
    ReportOrder receive_order; // FI_EP_MSG only
    EndpointCounts counts{};
    Inbox inboxes[2];
    ReportOrder transmit_order;
    ContextIndex cancellable; // requests that have not begun, and offers

    const bool connected_type;
    Ordering ordering = Ordering::basic;
    size_t queue_size = kDefaultQueueSize;
    size_t min_multi_receive = 64;
    bool ended = false; // the one connection of FI_EP_MSG is over
    bool closing = false;
    bool lingers = false; // the application has let go of it, so it only delivers what it has accepted
    bool reports_requests_in_order = false;
    bool reports_strangers = false; // FI_SOURCE_ERR

    SharedReceives* shared_receives = nullptr;
    uint64_t shared_receive_flags = 0;

    std::multimap<void*, Unexpected*> claimed; // by the context of FI_CLAIM
    List<Unexpected> spare_messages;           // small records, kept for reuse
    size_t spare_count = 0;
    size_t unexpected_bytes = 0;
    size_t unexpected_injected = 0; // those of the bytes that came in payloads which no sender can keep
    size_t unexpected_count = 0;
    wire::Pressure pressure = wire::Pressure::none;
    wire::Pressure memory_pressure = wire::Pressure::none; // what the process's limits call for
    size_t weight_when_checked = 0; // of the unexpected messages, when that was last looked at
    bool warned_of_pressure = false;

    Address name;
    uint64_t incarnation;
    const TimePoint opened = now();
    uint32_t hellos_sent = 0;
    Gate gate;
    const AddressTable* addresses = nullptr;
    std::optional<Listeners> listeners;
    List<Peer> peers; // owned
    std::unordered_map<Address, Peer*> peers_by_name;

    std::vector<std::byte> connection_data; // FI_EP_MSG: what its connect or accept carries
    EventQueue* events = nullptr;
    fid* handle = nullptr; // the subject of its events
};

} // namespace ibx
