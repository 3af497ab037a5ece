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

    // Whether one more message of that size is sure to call for no backpressure.
    bool has_ample_room(size_t payload) const { return weight() + payload + kWeightOfRecord < ample_below_; }

    // The second is for a message that has_ample_room(), and never tells anybody.
    void add(const Unexpected& message) {
        const bool is_ample = has_ample_room(message.room);
        count(message);
        if (!is_ample) push_back(*message.peer);
    }
    void count(const Unexpected& message) {
        ++messages_;
        bytes_ += payload_bytes(message);
        injected_bytes_ += injected_bytes(message);
    }

    void remove(const Unexpected& message) noexcept {
        --messages_;
        forget_payload(message);
        if (level_ != wire::Backpressure::none) [[unlikely]]
            relieve();
    }
    // For a message that stays, but is about to lose its payload.
    void forget_payload(const Unexpected& message) noexcept {
        assert(bytes_ >= payload_bytes(message));
        bytes_ -= payload_bytes(message);
        injected_bytes_ -= injected_bytes(message);
    }

    // Call it now and then. It says whether a large pile of messages has gone since the last time.
    bool review() noexcept;

    size_t messages() const { return messages_; }
    size_t bytes() const { return bytes_; }

private:
    static constexpr size_t kWeightOfRecord = 256;

    static size_t payload_bytes(const Unexpected& message) {
        return message.form == Unexpected::Form::payload ? message.room : 0;
    }
    static size_t injected_bytes(const Unexpected& message) {
        return message.room <= kInjectSize ? payload_bytes(message) : 0;
    }

    wire::Backpressure level_for(size_t (*weigh)(size_t)) const;
    size_t weight() const { return bytes_ + kWeightOfRecord * messages_; }
    void push_back(Peer& sender);
    void relieve();

    PeerTable& peers_;
    size_t messages_ = 0;
    size_t bytes_ = 0;
    size_t injected_bytes_ = 0; // those that came in payloads which no sender can keep
    size_t weight_when_checked_ = 0;
    size_t ample_below_ = 0; // a weight; push_back() works it out, and whatever could lower it clears it
    wire::Backpressure level_ = wire::Backpressure::none;
    wire::Backpressure memory_level_ = wire::Backpressure::none; // what the process's own limits call for
    bool warned_ = false;
};

// The sender's side.
void on_backpressure(Peer& peer, const wire::Header& header);

} // namespace ibx
