#pragma once

#include "protocol/operation.h"

namespace ibx {

struct Endpoint;
struct Unexpected;

enum class PeerState : uint8_t {
    idle,
    dialling,    // this side's request is out
    backing_off, // between two attempts
    accepting,   // the peer's request is answered, and the link is not up yet
    connected,
    leaving, // both sides have agreed to close, and the link is draining
    ended,   // FI_EP_MSG only, which never reconnects
};

// What starts afresh with each connection.
struct Session {
    // Acks count the frames that wanted one, modulo 2^32.
    uint32_t acks_received = 0;
    uint32_t ack_to_send = 0; // lags behind `delivered` while a refusal waits, so as not to pass it
    uint32_t ack_sent = 0;
    uint32_t delivered = 0;
    uint32_t refusals_waiting = 0;

    uint64_t frames = 0; // sent and received
    size_t eager_limit = 0;
    size_t direct_limit = 0;
    size_t rma_launched = 0; // this side's reads, writes and atomics, from their first frame to their end
    size_t replies_owed = 0; // records made for the peer's requests
    bool one_sided = false;

    // The message whose tail frames are still coming has a receive, or is unexpected.
    Operation* arriving_receive = nullptr;
    Unexpected* arriving_message = nullptr;

    wire::Pressure pressure_heard = wire::Pressure::none;
    wire::Pressure pressure_to_tell = wire::Pressure::none;
    wire::Pressure pressure_told = wire::Pressure::none;

    std::optional<wire::Parting> parting_to_tell;
    bool asked_to_part = false; // by this side
    bool peer_asks_to_part = false;
    bool agreed_to_part = false; // this side starts nothing new on the connection
    bool peer_is_closing = false;
};

struct FlushTag;
struct TimerTag;

// Another endpoint, known by its listening name. It outlives its connections.
struct Peer : Hook<>, Hook<FlushTag>, Hook<TimerTag> {
    Peer(Endpoint& owner, const Address& listening_name) : endpoint(owner), name(listening_name) {}

    Endpoint& endpoint;
    ConnectionHandle connection;

    // A message shorter than this goes straight to the link. It is 0 while anything waits ahead.
    size_t express_limit = 0;
    // Bytes that may be sent before the next poll, so that a sender cannot stay deaf to push-back.
    ptrdiff_t allowance = 0;
    fi_addr_t address = FI_ADDR_NOTAVAIL;
    Session session;

    List<Operation> requests;
    List<Operation> replies; // go before requests, so that a blocked request cannot stall what it waits for
    List<Operation> unacknowledged;
    List<Operation> unconfirmed;
    List<Operation> waiting;
    size_t queued = 0;     // the length of `requests`
    size_t unfinished = 0; // this side's own operations, wherever they are
    size_t unexpected = 0; // messages of this peer that no receive has taken

    PeerState state = PeerState::idle;
    enum class Refused : uint8_t { nothing, message, rma } refused = Refused::nothing; // with -FI_EAGAIN
    bool removed = false; // from the address vector
    bool left = false;    // in good order, so its silence is no sign of trouble
    bool ever_connected = false;
    Address name;
    std::vector<Address> aliases; // its other addresses, if it listens on the wildcard
    uint64_t incarnation = 0;
    uint32_t serial = 0;
    TimePoint due;      // of its timer
    TimePoint deadline; // of connecting
    Duration backoff;

    bool is_up() const { return state == PeerState::connected || state == PeerState::leaving; }

    bool at_rest() const { return requests.empty() && replies.empty() && unfinished == 0 && waiting.empty(); }
};

} // namespace ibx
