#include "link/datagram/shared.h"

#include "support/failure.h"

namespace ibx::datagram {
namespace {

constexpr uint8_t kEcnBits = 3;
constexpr Duration kPauseBetweenDrops = std::chrono::seconds(1);
constexpr size_t kFirstBuffers = 2 * kMostInFlight;
constexpr size_t kBuffersPerPeer = 4; // its first window, and its reports

} // namespace

void Counts::report(Statistics& statistics) const {
    statistics.add("datagram_frames", frames);
    statistics.add("datagram_packets", packets);
    statistics.add("datagram_resends", resends);
    statistics.add("datagram_reports", reports);
    statistics.add("datagram_drops", drops);
    statistics.add("datagram_duplicates", duplicates);
}

Shared::Shared(std::shared_ptr<verbs::Adapter> its_adapter, const Settings& link_settings,
               uint32_t inline_bytes, Counts& kept_counts, WakeEvent& wake, EventFd& service)
    : settings(link_settings),
      adapter(std::move(its_adapter)),
      counts(kept_counts),
      qp(*adapter, inline_bytes),
      channel(verbs::open_channel(adapter->port(), settings)),
      wake_event(wake),
      service_event(service),
      timers(settings.datagram_tick) {}

Slot Shared::add_association() {
    if (size_t(first_free) == table.size()) table.push_back({.peer_slot = Slot(table.size() + 1)});
    ++associations;
    return std::exchange(first_free, table[first_free].peer_slot);
}

void Shared::free_association(Slot slot) noexcept {
    Association& association = table[slot];
    if (association.path) qp.paths.release(*association.path, qp.posted());
    association = {.peer_slot = std::exchange(first_free, slot)};
    --associations;
}

void Shared::start_for(verbs::Id& id) try {
    ibv_qp_attr attributes{.qp_state = IBV_QPS_INIT};
    int mask = 0;
    if (!id.qp_attributes(attributes, mask)) fail_from_errno("asking for the partition");
    qp.start({.qkey = attributes.qkey, .pkey_index = attributes.pkey_index, .port_num = attributes.port_num});
    qp.grow_to(kFirstBuffers + kBuffersPerPeer * associations);
} catch (const Failure& failure) {
    if (qp.is_unreadable()) fail("it could not be set up");
    ibx::fail(FI_EOPNOTSUPP, failure.what());
}

Path& Shared::acquire_path(ibv_ah_attr attributes) try {
    if (adapter->port().transport == "InfiniBand") {
        attributes.sl = settings.service_level.value_or(attributes.sl);
    } else {
        // A way back has these from a datagram, where they mean nothing or tell of congestion.
        attributes.dlid = attributes.src_path_bits = 0;
        attributes.grh.traffic_class &= ~kEcnBits;
    }
    return qp.paths.acquire(attributes);
} catch (const Failure& failure) {
    if (failure.code() == FI_EAGAIN) drop_dormant();
    throw;
}

// The adapter has no more address handles, so dormant peers give theirs up, and are dialled when they are
// next needed.
void Shared::drop_dormant() noexcept {
    if (now() < next_drop) return;
    next_drop = now() + kPauseBetweenDrops;
    for (size_t slot = 0; slot < table.size(); ++slot) {
        Association& association = table[Slot(slot)];
        if (!association.dormant) continue;
        say_goodbye(association, header_of_dormant(association, PacketType::goodbye));
        free_association(Slot(slot));
    }
}

void Shared::say_goodbye(const Association& to, const Header& header) noexcept try {
    if (!to.path || fatal_error) return;
    goodbyes.push_back({header, to.path, to.peer_qp});
    ++to.path->users;
    send_goodbyes();
} catch (const std::bad_alloc&) { // as if it were lost
}

void Shared::send_goodbyes() noexcept {
    for (; !goodbyes.empty() && !fatal_error && qp.can_send(); goodbyes.pop_back()) {
        const Goodbye& goodbye = goodbyes.back();
        qp.signal_next(); // which lets the address handle go
        if (!qp.send(goodbye.header, {}, *goodbye.path, goodbye.peer_qp)) fail(kRefused);
        last_goodbye = qp.posted();
        qp.paths.release(*goodbye.path, last_goodbye);
    }
}

Header Shared::header_of_dormant(const Association& association, PacketType type) const {
    return {.key = association.key,
            .slot = association.peer_slot,
            .ack = association.received.expected,
            .frames = association.frames,
            .type = type,
            .window = window};
}

[[gnu::cold, gnu::noinline]] void Shared::fail(const char* why) noexcept {
    if (!fatal_error) fatal_error = why;
    need_poll();
    remind();
}

[[gnu::noinline]] void Shared::note_sender() noexcept {
    const size_t share = qp.buffers() / 2 / std::max(++senders, earlier_senders);
    window = std::clamp<size_t>(share, 1, kMostInFlight);
}

void Shared::begin_epoch() noexcept {
    ++epoch;
    earlier_senders = std::exchange(senders, 0);
}

} // namespace ibx::datagram
