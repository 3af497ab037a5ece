#pragma once

#include <array>
#include <cassert>

#include "link/link.h"

// The tables through which a link and its connections find each other: the batch of events
// and the lists of connections that need work. A connection puts itself in a list, and never calls the link.
namespace ibx::verbs {

class VerbsConnection;

// The events that the poll under way will return.
class EventBatch {
public:
    EventBatch() = default;
    EventBatch(const EventBatch&) = delete;

    void clear() { end_ = events_.data(); }
    bool empty() const { return end_ == events_.data(); }
    std::span<LinkEvent> all() { return {events_.data(), end_}; }
    std::span<const LinkEvent> first() const { return {events_.data(), 1}; }

    // Whether a connection may add one event of each kind. The frames of one CQ poll always fit.
    bool has_room() const { return end_ < &events_[kCapacity - kKinds]; }

    LinkEvent& add(Connection* connection, LinkEvent::Kind kind, uint32_t size = 0) {
        assert(end_ < events_.end());
        end_->connection = connection;
        end_->size = size;
        end_->kind = kind;
        return *end_++;
    }

private:
    static constexpr size_t kCapacity = 128;
    static constexpr size_t kKinds = 6;

    std::array<LinkEvent, kCapacity> events_;
    LinkEvent* end_ = events_.data();
};

// Tags for the lists that a connection can stand in at the same time.
struct Alive;
struct Scheduled;
struct Waiting;
struct Reposting;
struct Unsignalled;

// What the link has to do for its connections.
struct WorkLists {
    // Tests the next two with one instruction.
    bool has_work_for_poll() const {
        static_assert(offsetof(WorkLists, after_poll) == sizeof before_poll);
        uint16_t both = 0;
        std::memcpy(&both, static_cast<const void*>(this), sizeof both);
        return both != 0;
    }

    // A held doorbell, a CQ backlog, receives to repost, or connections to finish connecting or to free.
    bool before_poll = false;
    bool after_poll = false; // connections are scheduled, halted or starved
    // The connection whose WRs are in the shared chain and not yet posted.
    VerbsConnection* doorbell_holder = nullptr;

    List<VerbsConnection, Alive> alive;
    List<VerbsConnection, Scheduled> scheduled;     // have events to give, or something to send
    List<VerbsConnection, Reposting> reposting;     // have private receives to repost
    List<VerbsConnection, Unsignalled> unsignalled; // have transfers that no signalled WR follows

    List<VerbsConnection, Waiting> undialled; // wait for the cap on connects in flight
    List<VerbsConnection, Waiting> dialling;  // count against that cap
    List<VerbsConnection, Waiting> replied;   // move to RTS once their owner has seen `up`
    List<VerbsConnection, Waiting> starved;   // wait for send buffers or CQ budget
    List<VerbsConnection, Waiting> halted;    // go down once their last completions are handled
    List<VerbsConnection, Waiting> draining;  // are closed, and their QPs may still hold shared buffers
    List<VerbsConnection, Waiting> closed;    // are freed when the batch in hand comes back

    unsigned connects_in_flight = 0;
    VerbsConnection* next_to_sweep = nullptr; // in `alive`; null between sweeps
};

} // namespace ibx::verbs
