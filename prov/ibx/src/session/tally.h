#pragma once

#include "support/runtime.h"
#include "wire/frame.h"

// Finding out whether a broken connection lost messages. Both sides count them, and compare their counts
// on the next connection before either sends another. So each reports a gap before a later message matches.
namespace ibx {

struct Peer;

// The counts of a peer's connections that have ended, modulo 2^32.
struct Tally {
    uint64_t epoch = 0; // the connection on which both sides began to count, or 0
    uint32_t sent = 0;
    uint32_t received = 0;
    uint32_t sent_lost = 0; // these two have been reported
    uint32_t received_lost = 0;
    uint32_t in_doubt = 0;    // of `sent`: the peer may lack them, and may not know it
    uint32_t unconfirmed = 0; // of those: the application takes them for sent
    uint32_t unsent = 0;      // failed for want of a connection, so they are for whoever listens there
    uint8_t dials_left = 0;   // for comparing the counts with no call from the application
    bool comparing = false;   // such a dial has begun
    bool doubt_reported = false;
    bool broke = false;     // the last connection ended with no goodbye
    bool was_reset = false; // the last connection ended as it does when the peer's process dies
    // Its address refused a dial. What a process had not received when it died is no gap in anybody's
    // messages, so nothing is reported. The counts stay, in case it lives and connects again.
    bool presumed_dead = false;
    TimePoint last_loss{};

    bool owes_notice() const { return !presumed_dead && (in_doubt > 0 || unsent > 0); }
};

// A connection has come up, or is about to end.
void resume_tally(Peer& peer) noexcept;
void close_tally(Peer& peer) noexcept;

// This many queued messages have failed, each with an error of its own.
void count_unsent(Peer& peer, size_t messages) noexcept;
// All that was sent on the connection has reached the peer.
void confirm_tally(Peer& peer) noexcept;
// The same if the link says so. Asking makes it find out.
void try_to_confirm_tally(Peer& peer) noexcept;

// Tells the application of unconfirmed messages whose fate will not soon be known.
void report_doubt(Peer& peer, int error) noexcept;
void presume_dead(Peer& peer) noexcept;

// Two records have turned out to be of one endpoint.
void merge_tallies(Peer& from, Peer& to) noexcept;
// The endpoint that the counts belong to is gone.
void forget_tally(Peer& peer) noexcept;

// For the outbox.
bool send_tally(Peer& peer) noexcept;
void on_tally(Peer& peer, FrameReader frame);
void on_gap(Peer& peer, FrameReader frame);

} // namespace ibx
