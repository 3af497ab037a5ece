#include "match/matcher.h"

#include <sys/mman.h>

#include "support/log.h"
#include "wire/frame.h"

namespace ibx {
namespace {

using wire::Pressure;

// Records with at most this much room all get this much, and are recycled.
constexpr size_t kSmallRoom = 16;
constexpr size_t kMostSpares = 4096;

// A pile that has grown by a step is weighed against the memory that the process may still have.
constexpr size_t kWeightStep = 512 << 10;
constexpr size_t kAmpleMemory = 4 << 20;
constexpr size_t kScarceMemory = 2 << 20; // for what is on its way already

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

size_t weight_of(const Endpoint& endpoint) {
    return endpoint.unexpected_bytes + 256 * endpoint.unexpected_count;
}

bool can_map(size_t size) {
    void* start = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return start != MAP_FAILED && munmap(start, size) == 0;
}

// The budget may be more than ulimit allows. Senders should wait before an allocation fails, be it the
// application's.
[[gnu::cold]] void check_memory(Endpoint& endpoint) {
    endpoint.weight_when_checked = weight_of(endpoint);
    endpoint.memory_pressure = can_map(kAmpleMemory)    ? Pressure::none
                               : can_map(kScarceMemory) ? Pressure::envelopes_only
                                                        : Pressure::refuse_sends;
}

void tell(Peer& peer, Pressure pressure) {
    peer.session.pressure_to_tell = pressure;
    peer.endpoint.engine.flush_soon(peer);
}

// Only peers that add to the pile are pushed back.
void push_back(Peer& sender) {
    Endpoint& endpoint = sender.endpoint;
    const Settings& settings = endpoint.engine.settings;
    if (weight_of(endpoint) >= endpoint.weight_when_checked + kWeightStep) check_memory(endpoint);
    endpoint.pressure = std::max({endpoint.pressure, endpoint.memory_pressure,
                                  pressure_on(endpoint, [](size_t amount) { return amount; })});
    if (endpoint.pressure <= sender.session.pressure_to_tell) return;
    tell(sender, endpoint.pressure);
    if (endpoint.pressure == Pressure::refuse_sends && !std::exchange(endpoint.warned_of_pressure, true)) {
        log::error(
            endpoint.name, " holds ", endpoint.unexpected_count, " messages (", endpoint.unexpected_bytes,
            " bytes) that no receive has matched, so their senders must wait; post receives, or raise ",
            endpoint.memory_pressure == Pressure::refuse_sends          ? "the limit on memory (ulimit -v)"
            : endpoint.unexpected_count >= settings.unexpected_messages ? "FI_IBX_UNEXPECTED_MESSAGES"
                                                                        : "FI_IBX_UNEXPECTED_BYTES");
    }
}

// Relief comes an eighth below each threshold, so that it does not flutter.
void relieve(Endpoint& endpoint) {
    // The allocator keeps what was freed, so no check would show that there is room again.
    if (endpoint.memory_pressure != Pressure::none &&
        weight_of(endpoint) <= endpoint.weight_when_checked / 2) {
        endpoint.memory_pressure = Pressure::none;
    }
    const Pressure eased = std::max(endpoint.memory_pressure,
                                    pressure_on(endpoint, [](size_t amount) { return amount + amount / 7; }));
    if (eased >= endpoint.pressure) return;
    endpoint.pressure = eased;
    for (Peer& peer : endpoint.peers) {
        if (peer.session.pressure_to_tell > eased) tell(peer, eased);
    }
}

wire::Cookie cookie_of(Bytes offer) { return FrameReader(offer).take<wire::Cookie>(); }

Unexpected& allocate_offer(Peer& peer, Bytes offer) {
    auto& offers = peer.session.offers;
    if (!offers) offers = std::make_unique<std::unordered_map<wire::Cookie, Unexpected*>>();
    const auto [place, is_new] = offers->try_emplace(cookie_of(offer));
    if (!is_new) violation("two offers have one cookie");
    try {
        return *(place->second = &allocate(peer.endpoint, offer.size()));
    } catch (...) {
        offers->erase(place);
        throw;
    }
}

void mark_lost(Unexpected& message) {
    forget_payload(message.peer->endpoint, message);
    message.form = Unexpected::Form::lost;
}

} // namespace

Unexpected& keep_unexpected(Peer& peer, const wire::Envelope& envelope, size_t length, Unexpected::Form form,
                            Bytes contents) {
    Endpoint& endpoint = peer.endpoint;
    const size_t room = form == Unexpected::Form::payload ? length : contents.size();
    Unexpected& message =
        form == Unexpected::Form::offer ? allocate_offer(peer, contents) : allocate(endpoint, room);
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
    endpoint.claimed.emplace(context, &message);
    endpoint.inbox(message.flags & wire::kTagged).unexpected.remove(message);
}

void drop(Unexpected& message) noexcept {
    Peer& peer = *message.peer;
    Endpoint& endpoint = peer.endpoint;
    if (!message.is_claimed()) endpoint.inbox(message.flags & wire::kTagged).unexpected.remove(message);
    if (message.form == Unexpected::Form::offer) peer.session.offers->erase(cookie_of(message.contents()));
    if (peer.session.arriving_message == &message) peer.session.arriving_message = nullptr;
    if (--peer.unexpected == 0 && peer.session.flush(wire::FlushLevel::matched).owed)
        endpoint.engine.flush_soon(peer);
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
    for (const auto& [context, message] : endpoint.claimed) drop(*message);
    endpoint.claimed.clear();
    for (Unexpected& spare : endpoint.spare_messages) deallocate(spare);
    endpoint.spare_count = 0;
}

Unexpected* find_offer(const Peer& peer, wire::Cookie cookie) {
    if (!peer.session.offers) return nullptr;
    const auto found = peer.session.offers->find(cookie);
    return found == peer.session.offers->end() ? nullptr : found->second;
}

void mark_incomplete_as_lost(Peer& peer) noexcept {
    const Session& session = peer.session;
    const size_t count = (session.offers ? session.offers->size() : 0) + (session.arriving_message ? 1 : 0);
    if (count == 0) return;
    if (session.arriving_message) mark_lost(*session.arriving_message);
    if (session.offers) {
        for (const auto& [cookie, offer] : *session.offers) mark_lost(*offer);
    }
    if (peer.endpoint.closing) return;
    log::error("the connection to ", peer.name, " ended before ", count,
               " of its large messages had been received; the receives that match them will fail");
}

bool review_unexpected(Endpoint& endpoint) noexcept {
    const size_t before = endpoint.weight_when_checked;
    if (endpoint.memory_pressure != Pressure::none) {
        if (can_map(kAmpleMemory)) endpoint.memory_pressure = Pressure::none;
        relieve(endpoint);
        return false;
    }
    endpoint.weight_when_checked = std::min(before, weight_of(endpoint));
    return before - endpoint.weight_when_checked >= kAmpleMemory;
}

void on_pressure(Peer& peer, const wire::Header& header) {
    if (header.detail > uint16_t(Pressure::refuse_sends)) violation("a level of pressure is unknown");
    peer.session.pressure_heard = Pressure(header.detail);
    peer.endpoint.engine.flush_soon(peer);
}

} // namespace ibx
