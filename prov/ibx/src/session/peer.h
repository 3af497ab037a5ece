#pragma once

#include <unordered_map>

#include "completion/operation.h"
#include "session/tally.h"
#include "support/countdown.h"
#include "support/timers.h"
#include "wire/hello.h"

namespace ibx {

struct Endpoint;
struct Stranger;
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

// Asks the peer to say when all earlier messages have been delivered, or matched.
struct Flush {
    uint64_t messages_done = 0;
    uint64_t messages_asked = 0; // by the flush that is out
    bool wanted = false;
    bool out = false;
    bool owed = false; // the answer to the peer's
};

// What starts afresh with each connection.
struct Session {
    // Acks count the frames that wanted one, modulo 2^32.
    uint32_t acks_received = 0;
    uint32_t ack_to_send = 0; // lags behind `delivered` while a refusal waits, so as not to pass it
    uint32_t ack_sent = 0;
    uint32_t delivered = 0;
    uint32_t refusals_waiting = 0;

    // A message counts as sent with its first frame, and as received with its last.
    uint64_t messages_sent = 0;
    uint64_t messages_received = 0;
    uint64_t other_frames = 0; // both ways
    uint64_t frames() const { return messages_sent + messages_received + other_frames; }
    size_t eager_limit = 0;
    size_t direct_limit = 0;
    size_t rma_launched = 0; // this side's reads, writes and atomics, from their first frame to their end
    size_t replies_owed = 0; // records made for the peer's requests
    bool one_sided = false;

    // The message whose tail frames are still coming has a receive, or is unexpected.
    Operation* arriving_receive = nullptr;
    Unexpected* arriving_message = nullptr;
    bool is_inside_message() const { return arriving_receive || arriving_message; }
    // The peer's offers that no receive has taken, once there has been one.
    std::unique_ptr<std::unordered_map<wire::Cookie, Unexpected*>> offers;

    uint64_t id = 0;                 // Hello::id() of the request that made the connection
    uint64_t messages_confirmed = 0; // the link has taken that many to the peer
    bool owes_introduction = false;
    bool owes_tally = false;
    bool awaits_tally = false; // no request goes until it has come
    bool heard_tally = false;

    Flush flushes[2]; // by wire::FlushLevel
    Flush& flush(wire::FlushLevel level) { return flushes[size_t(level)]; }
    bool withdrawing = false; // a send was cancelled, and no flush has been answered since

    wire::Pressure pressure_heard = wire::Pressure::none;
    wire::Pressure pressure_to_tell = wire::Pressure::none;
    wire::Pressure pressure_told = wire::Pressure::none;

    std::optional<wire::Parting> parting_to_tell;
    uint64_t messages_before_asking = 0;
    bool asked_to_part = false; // by this side
    bool peer_asks_to_part = false;
    bool agreed_to_part = false; // this side starts nothing new on the connection
    bool peer_is_closing = false;
};

struct FlushTag;

// Another endpoint, known by its listening name. It outlives its connections.
struct Peer : Hook<>, Hook<FlushTag> {
    Peer(Endpoint& owner, const Address& listening_name, Timers<Peer>& timers)
        : endpoint(owner), name(listening_name), timer(timers, *this) {}

    Endpoint& endpoint;
    ConnectionHandle connection;

    // A message shorter than this goes straight to the link. It is 0 while anything waits ahead.
    size_t express_limit = 0;
    // Bytes that may be sent before the next poll, so that a sender cannot stay deaf to push-back.
    ptrdiff_t allowance = 0;
    fi_addr_t address = FI_ADDR_NOTAVAIL;
    fi_addr_t source_id = FI_ADDR_NOTAVAIL; // what completions call it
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
    std::vector<Address> aliases;             // its other addresses, if it listens on the wildcard
    std::shared_ptr<const Stranger> stranger; // for its completions, while it is not in the address vector
    uint64_t incarnation = 0;
    uint32_t serial = 0;
    Tally tally;

    Timers<Peer>::Timer timer;
    Countdown patience;                 // for connecting, or for the answer to a withdrawal
    Duration patience_before_accepting; // what this side's own attempts had left
    TimePoint next_step;                // of connecting: the next attempt, or the earliest probe
    Duration backoff;
    Credentials credentials; // of this side's request
    ConnectionHandle probe;  // finds out whether the host of a silent peer is alive
    ConnectionHandle ping;   // FI_EP_MSG: finds out whether its process is stopped
    bool showed_life = false;
    bool said_to_be_late = false;

    // All that hold operations, with the oldest requests first.
    std::array<List<Operation>*, 5> lists() {
        return {&unconfirmed, &unacknowledged, &waiting, &replies, &requests};
    }

    void close_probes() {
        probe.reset();
        ping.reset();
    }

    bool is_up() const { return state == PeerState::connected || state == PeerState::leaving; }

    bool at_rest() const {
        return requests.empty() && replies.empty() && unfinished == 0 && waiting.empty() &&
               !session.awaits_tally;
    }
};

} // namespace ibx
