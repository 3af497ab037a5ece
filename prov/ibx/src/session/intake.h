#pragma once

#include "session/peer_table.h"

// Whether an index of a scalable endpoint takes requests. It can report them only while its receive context
// is enabled, yet its transmit context needs connections at other times too. So it tells each peer, whose
// outbox then holds its requests, sends them or fails them.
namespace ibx {

// Whether peers may use this side's provider keys without its software, which then could not count them.
inline bool allows_one_sided(const PeerTable& table) {
    const Counters& counters = table.reporter.counters;
    return table.regions.mode().one_sided && !counters.remote_write && !counters.remote_read &&
           table.gpu.admits_adapters();
}
// The peer has said the same of itself. The connection must be up.
void set_one_sided(Peer& peer, bool allowed);

// Comes before set_intake(), since only a peer that is awake can be told. Throws bad_alloc.
void wake_connected_peers(PeerTable& table);
void set_intake(PeerTable& table, Intake intake) noexcept;

// Whether requests of the peer's may be on their way, or may yet start.
inline bool may_send_requests(const Peer& peer) {
    const Intake told = peer.session.flow.intake_told;
    return told == Intake::open || told == Intake::closing;
}

// For the outbox: sends what this side has to say about either side's intake. False if some of it must wait.
bool send_intake(Peer& peer) noexcept;
void on_intake(Peer& peer, const wire::Header& header);

// For the oldest request that is queued, while the peer's intake is not open. False if it must wait.
bool turn_away(Operation& request) noexcept;

} // namespace ibx
