#include "worker/endpoint.h"

#include "match/matcher.h"
#include "protocol/receive.h"
#include "session/loss.h"
#include "session/peer_table.h"
#include "worker/worker.h"

namespace ibx {

Endpoint::Endpoint(Engine& domain_engine, bool is_connected_type, const AuthKey& key)
    : engine(domain_engine),
      route_mask(is_connected_type ? 0 : ~fi_addr_t{0}),
      connected_type(is_connected_type),
      incarnation(random_bits()),
      gate(is_connected_type, key) {
    engine.endpoints.push_back(*this);
}

bool Endpoint::make_room_for_reports() const noexcept {
    return (!transmit_queue || transmit_queue->make_room()) && (!receive_queue || receive_queue->make_room());
}

void Endpoint::stop_reporting() noexcept {
    closing = true;
    transmit_queue = receive_queue = nullptr;
    counters = {};
    fail_receives(*this, nullptr, FI_ECANCELED, {});
}

Endpoint::~Endpoint() {
    stop_reporting();
    for (Peer& peer : peers) fail_operations(peer, FI_ECANCELED, {});
    drop_all_unexpected(*this);
    for (Peer& peer : peers) destroy(peer);
}

} // namespace ibx
