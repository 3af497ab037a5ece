#pragma once

#include "match/unexpected_messages.h"
#include "session/peer_table.h"

namespace ibx {

// Keeps an endpoint's unexpected messages within FI_IBX_UNEXPECTED_BYTES and FI_IBX_UNEXPECTED_MESSAGES, by
// backpressure. Near the limit senders are asked to keep their payloads, and at it to stop. The link's
// credits are never withheld, so everything else still flows.
class Budget {
public:
    explicit Budget(PeerTable& peers) : peers_(peers) {}

    void add(const Unexpected& message);
    void remove(const Unexpected& message) noexcept;
    // For a message that stays, but is about to lose its payload.
    void forget_payload(const Unexpected& message) noexcept;

    // Call it now and then. It says whether a large pile of messages has gone since the last time.
    bool review() noexcept;

    size_t messages() const { return messages_; }
    size_t bytes() const { return bytes_; }

private:
    wire::Backpressure level_for(size_t (*weigh)(size_t)) const;
    size_t weight() const { return bytes_ + 256 * messages_; }
    void push_back(Peer& sender);
    void relieve();

    PeerTable& peers_;
    size_t messages_ = 0;
    size_t bytes_ = 0;
    size_t injected_bytes_ = 0; // those that came in payloads which no sender can keep
    size_t weight_when_checked_ = 0;
    wire::Backpressure level_ = wire::Backpressure::none;
    wire::Backpressure memory_level_ = wire::Backpressure::none; // what the process's own limits call for
    bool warned_ = false;
};

// The sender's side.
void on_backpressure(Peer& peer, const wire::Header& header);

} // namespace ibx
