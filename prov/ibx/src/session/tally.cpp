#include "session/tally.h"

#include "session/finish.h"
#include "session/outbox.h"
#include "support/log.h"

namespace ibx {
namespace {

// How far one count is ahead of another. A peer's may be anything.
uint32_t lead(uint32_t count, uint32_t other) { return std::max(static_cast<int32_t>(count - other), 0); }

void report_gap(Peer& peer, uint64_t direction, int error, const auto&... words) noexcept {
    std::string text;
    try {
        text = concat(words...);
    } catch (const std::bad_alloc&) {
        // The error code still tells.
    }
    log::error(words...);
    report_loss(peer.endpoint, direction, error, text);
}

const char* messages(uint32_t count) { return count == 1 ? " message " : " messages "; }

void report_missing(Peer& peer, uint32_t count, uint64_t nanoseconds_since_loss) {
    const bool were_for_predecessor =
        nanoseconds_since_loss > uint64_t((now() - peer.endpoint.opened).count());
    if (count == 0 || were_for_predecessor) return;
    report_gap(peer, FI_RECV, FI_ECONNRESET, count, messages(count), "from ", peer.name,
               " went missing, so later ones may match the wrong receives; check the network");
}

uint64_t nanoseconds_since_loss(const Tally& tally) { return (now() - tally.last_loss).count(); }

void count_as_sent_and_lost(Tally& tally, uint32_t messages) {
    tally.sent += messages;
    tally.sent_lost += messages;
    tally.in_doubt += messages;
}

// For messages that failed on their way to another address of a peer that is connected.
bool send_gap(Peer& peer) {
    Tally& tally = peer.tally;
    if (tally.unsent == 0 || peer.session.awaits_tally) return true;
    OutgoingFrame frame(peer, sizeof(wire::Gap));
    if (!frame) return false;
    frame.put(wire::Gap{frame.header(wire::Type::gap), nanoseconds_since_loss(tally), tally.unsent});
    frame.commit();
    count_as_sent_and_lost(tally, std::exchange(tally.unsent, 0));
    return true;
}

} // namespace

void resume_tally(Peer& peer) noexcept {
    Tally& tally = peer.tally;
    count_as_sent_and_lost(tally, std::exchange(tally.unsent, 0));
    tally.presumed_dead = tally.broke = false;
    peer.session.owes_tally = peer.session.awaits_tally = tally.epoch != 0 || tally.in_doubt > 0;
    if (tally.epoch == 0 && tally.in_doubt == 0) tally.epoch = peer.session.id;
}

void close_tally(Peer& peer) noexcept {
    if (!peer.is_up()) return;
    Tally& tally = peer.tally;
    const Session& session = peer.session;
    const uint32_t unconfirmed = session.messages_sent - session.messages_confirmed;
    tally.sent += session.messages_sent;
    tally.received += session.messages_received;
    tally.received_lost += session.is_inside_message(); // the receive that matches it tells
    tally.in_doubt += unconfirmed;
    tally.unconfirmed += unconfirmed;
    if (session.messages_sent > 0) tally.last_loss = now();
}

void count_unsent(Peer& peer, size_t messages) noexcept {
    if (messages == 0) return;
    Tally& tally = peer.tally;
    tally.last_loss = now();
    if (!peer.is_up()) {
        tally.unsent += messages;
        return;
    }
    count_as_sent_and_lost(tally, messages);
}

void confirm_tally(Peer& peer) noexcept {
    Session& session = peer.session;
    if (session.owes_tally || session.awaits_tally) return;
    session.messages_confirmed = session.messages_sent;
    peer.tally.in_doubt = 0;
}

void try_to_confirm_tally(Peer& peer) noexcept {
    const bool has_doubt =
        peer.session.messages_confirmed != peer.session.messages_sent || peer.tally.in_doubt > 0;
    // A link that has failed has nothing left to drain either.
    if (has_doubt && peer.is_up() && peer.connection->drained() && peer.connection->fault.code == 0)
        confirm_tally(peer);
}

void report_doubt(Peer& peer, int error) noexcept {
    if (peer.tally.presumed_dead) return;
    const uint32_t count = std::exchange(peer.tally.unconfirmed, 0);
    if (count == 0) return;
    peer.tally.doubt_reported = true;
    report_gap(peer, FI_SEND, error, "up to ", count, messages(count), "to ", peer.name,
               " may have been lost with the connection; check the network, and the output of that process");
}

void presume_dead(Peer& peer) noexcept {
    peer.tally.presumed_dead = true;
    peer.tally.comparing = false;
    peer.tally.dials_left = 0;
}

void merge_tallies(Peer& from, Peer& to) noexcept {
    report_doubt(from, FI_ECONNRESET);
    const Tally old = std::exchange(from.tally, {});
    if (!old.owes_notice()) return;
    to.tally.unsent += old.unsent + old.in_doubt;
    to.tally.last_loss = std::max(to.tally.last_loss, old.last_loss);
}

void forget_tally(Peer& peer) noexcept {
    Tally& tally = peer.tally;
    // What a process had not received when it died is no gap in anybody's messages.
    if (!tally.was_reset) report_doubt(peer, FI_ECONNRESET);
    tally = {.unsent = tally.unsent, .last_loss = tally.last_loss};
}

bool send_tally(Peer& peer) noexcept {
    Session& session = peer.session;
    if (!session.owes_tally) return send_gap(peer);
    OutgoingFrame frame(peer, sizeof(wire::Tally));
    if (!frame) return false;
    const Tally& tally = peer.tally;
    frame.put(wire::Tally{frame.header(wire::Type::tally), tally.epoch, nanoseconds_since_loss(tally),
                          tally.sent, tally.received, tally.in_doubt});
    frame.commit();
    session.owes_tally = false;
    return true;
}

void on_tally(Peer& peer, FrameReader frame) {
    Session& session = peer.session;
    Tally& own = peer.tally;
    const auto epoch = frame.take<uint64_t>();
    const auto age_of_loss = frame.take<uint64_t>();
    auto sent = frame.take<uint32_t>();
    auto received = frame.take<uint32_t>();
    const auto in_doubt = frame.take<uint32_t>();
    if (peer.endpoint.connected_type || std::exchange(session.heard_tally, true))
        violation("a tally is out of place");
    if (!std::exchange(session.awaits_tally, false)) session.owes_tally = true;

    // One side has no counts. What the other doubts must then be taken for lost.
    if (epoch != own.epoch || epoch == 0) {
        own.epoch = session.id;
        own.sent = own.in_doubt;
        own.sent_lost = own.in_doubt - own.unconfirmed;
        own.received = own.received_lost = received = 0;
        sent = in_doubt;
    }

    const uint32_t sent_lost = lead(own.sent, received);
    const uint32_t newly_sent_lost = lead(sent_lost, std::exchange(own.sent_lost, sent_lost));
    if (newly_sent_lost > 0 && (!own.doubt_reported || own.unconfirmed > 0)) {
        report_gap(peer, FI_SEND, FI_ECONNRESET, newly_sent_lost, messages(newly_sent_lost), "to ", peer.name,
                   " went missing when the connection broke; check the network");
    }

    const uint32_t received_lost = lead(sent, own.received);
    report_missing(peer, lead(received_lost, std::exchange(own.received_lost, received_lost)), age_of_loss);

    own.in_doubt = std::min(own.in_doubt, sent_lost); // until the peer is known to have heard
    own.unconfirmed = own.dials_left = 0;
    own.doubt_reported = own.comparing = false;
    peer.endpoint.engine.flush_soon(peer);
}

void on_gap(Peer& peer, FrameReader frame) {
    const auto age_of_loss = frame.take<uint64_t>();
    const auto count = frame.take<uint32_t>();
    peer.tally.received_lost += count;
    report_missing(peer, count, age_of_loss);
}

} // namespace ibx
