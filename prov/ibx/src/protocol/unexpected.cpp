#include "protocol/unexpected.h"

#include "protocol/frame.h"
#include "support/log.h"

namespace ibx {
namespace {

using wire::Pressure;

// Records with at most this much room all get this much, and are recycled.
constexpr size_t kSmallRoom = 16;
constexpr size_t kMostSpares = 4096;

Unexpected& allocate(Endpoint& endpoint, size_t room) {
    if (room <= kSmallRoom && endpoint.spare_count > 0) {
        --endpoint.spare_count;
        return endpoint.spare_messages.pop_front();
    }
    return *new (operator new(sizeof(Unexpected) + std::max(room, kSmallRoom))) Unexpected;
}

void deallocate(Unexpected& message) {
    message.~Unexpected();
    operator delete(&message);
}

size_t payload_bytes(const Unexpected& message) {
    return message.form == Unexpected::Form::payload ? message.room : 0;
}

size_t injected_bytes(const Unexpected& message) {
    return message.room <= kInjectSize ? payload_bytes(message) : 0;
}

void forget_payload(Endpoint& endpoint, const Unexpected& message) {
    endpoint.unexpected_bytes -= payload_bytes(message);
    endpoint.unexpected_injected -= injected_bytes(message);
}

// The last quarter of the budget is for inject-sized payloads. Larger ones that were already on their way
// must not use it up, or the one message that the receiver waits for could be refused.
Pressure pressure_on(const Endpoint& endpoint, size_t (*weigh)(size_t)) {
    const Settings& settings = endpoint.engine.settings;
    const size_t budget = settings.unexpected_bytes;
    const size_t bytes = weigh(endpoint.unexpected_bytes);
    if (weigh(endpoint.unexpected_count) >= settings.unexpected_messages ||
        (bytes >= budget && weigh(endpoint.unexpected_injected) >= budget / 4)) {
        return Pressure::refuse_sends;
    }
    return bytes >= budget / 4 * 3 ? Pressure::envelopes_only : Pressure::none;
}

void tell(Peer& peer, Pressure pressure) {
    peer.session.pressure_to_tell = pressure;
    peer.endpoint.engine.flush_soon(peer);
}

// Only peers that add to the pile are pushed back.
void push_back(Peer& sender) {
    Endpoint& endpoint = sender.endpoint;
    const Settings& settings = endpoint.engine.settings;
    endpoint.pressure =
        std::max(endpoint.pressure, pressure_on(endpoint, [](size_t amount) { return amount; }));
    if (endpoint.pressure <= sender.session.pressure_to_tell) return;
    tell(sender, endpoint.pressure);
    if (endpoint.pressure == Pressure::refuse_sends && !std::exchange(endpoint.warned_of_pressure, true)) {
        log::error(
            endpoint.name, " holds ", endpoint.unexpected_count, " messages (", endpoint.unexpected_bytes,
            " bytes) that no receive has matched, so their senders must wait; post receives, or raise ",
            endpoint.unexpected_count >= settings.unexpected_messages ? "FI_IBX_UNEXPECTED_MESSAGES"
                                                                      : "FI_IBX_UNEXPECTED_BYTES");
    }
}

// Relief comes an eighth below each threshold, so that it does not flutter.
void relieve(Endpoint& endpoint) {
    const Pressure eased = pressure_on(endpoint, [](size_t amount) { return amount + amount / 7; });
    if (eased >= endpoint.pressure) return;
    endpoint.pressure = eased;
    for (Peer& peer : endpoint.peers) {
        if (peer.session.pressure_to_tell > eased) tell(peer, eased);
    }
}

bool is_claimed(Unexpected& message) { return !List<Unexpected, ByTag>::holds(message); }

bool depends_on(const Unexpected& message, const Peer& peer) {
    return message.peer == &peer &&
           (message.form == Unexpected::Form::offer || message.stored < message.room);
}

} // namespace

Unexpected& keep_unexpected(Peer& peer, const wire::Envelope& envelope, size_t length, Unexpected::Form form,
                            Bytes contents) {
    Endpoint& endpoint = peer.endpoint;
    const size_t room = form == Unexpected::Form::payload ? length : contents.size();
    Unexpected& message = allocate(endpoint, room);
    message.peer = &peer;
    message.tag = envelope.tag;
    message.data = envelope.data;
    message.length = length;
    message.stored = contents.size();
    message.room = room;
    message.arrival = endpoint.engine.age_in_seconds();
    message.flags = envelope.header.flags;
    message.form = form;
    copy_payload(message.storage(), contents.data(), contents.size());

    endpoint.inbox(message.flags & wire::kTagged).unexpected.add(message);
    ++peer.unexpected;
    ++endpoint.unexpected_count;
    endpoint.unexpected_bytes += payload_bytes(message);
    endpoint.unexpected_injected += injected_bytes(message);
    push_back(peer);
    return message;
}

void claim(Unexpected& message, void* context) {
    Endpoint& endpoint = message.peer->endpoint;
    endpoint.inbox(message.flags & wire::kTagged).unexpected.remove(message);
    message.claimant = context;
    endpoint.claimed.push_back(message);
}

void drop(Unexpected& message) noexcept {
    Peer& peer = *message.peer;
    Endpoint& endpoint = peer.endpoint;
    if (is_claimed(message)) {
        endpoint.claimed.remove(message);
    } else {
        endpoint.inbox(message.flags & wire::kTagged).unexpected.remove(message);
    }
    if (peer.session.arriving_message == &message) peer.session.arriving_message = nullptr;
    --peer.unexpected;
    --endpoint.unexpected_count;
    forget_payload(endpoint, message);
    if (endpoint.pressure != Pressure::none) relieve(endpoint);

    if (message.room > kSmallRoom || endpoint.spare_count == kMostSpares) return deallocate(message);
    endpoint.spare_messages.push_front(message);
    ++endpoint.spare_count;
}

void drop_all_unexpected(Endpoint& endpoint) noexcept {
    for (Inbox& inbox : endpoint.inboxes) {
        for (Unexpected& message : inbox.unexpected.arrivals()) drop(message);
    }
    for (Unexpected& message : endpoint.claimed) drop(message);
    for (Unexpected& spare : endpoint.spare_messages) deallocate(spare);
    endpoint.spare_count = 0;
}

void drop_incomplete(Peer& peer) noexcept {
    if (peer.unexpected == 0) return;
    Endpoint& endpoint = peer.endpoint;
    for (Inbox& inbox : endpoint.inboxes) {
        for (Unexpected& message : inbox.unexpected.arrivals()) {
            if (depends_on(message, peer)) drop(message);
        }
    }
    for (Unexpected& message : endpoint.claimed) {
        if (!depends_on(message, peer)) continue;
        forget_payload(endpoint, message);
        message.form = Unexpected::Form::lost;
    }
}

void on_pressure(Peer& peer, const wire::Header& header) {
    if (header.detail > uint16_t(Pressure::refuse_sends)) violation("a level of pressure is unknown");
    peer.session.pressure_heard = Pressure(header.detail);
    peer.endpoint.engine.flush_soon(peer);
}

} // namespace ibx
