#include "link/shm/handshake.h"

#include <algorithm>
#include <bit>

#include "link/shm/layout.h"
#include "link/shm/sealed_memory.h"
#include "link/shm/wire_address.h"
#include "support/failure.h"

namespace ibx::shm {
namespace {

constexpr std::array<char, 4> kMagic{'i', 'b', 'x', 's'};

struct Packet {
    std::array<char, 4> magic;
    uint16_t version;
    Handshake::Kind kind;
    uint8_t group;
    uint16_t member;
    uint16_t window;
    uint32_t bulk_bytes;
    Canary canary;
    WireAddress source;
    WireAddress destination;
    uint16_t greeting_size;
    std::byte greeting[54];
};
static_assert(sizeof(Packet) == 128 && sizeof Packet::greeting >= kMaxGreeting);

bool has_doorbell(const Packet& packet) { return packet.kind >= Handshake::Kind::memory; }

bool is_valid(const Packet& packet) {
    using enum Handshake::Kind;
    const uint32_t bulk = packet.bulk_bytes;
    return packet.kind >= connect && packet.kind <= doorbell && packet.greeting_size <= kMaxGreeting &&
           packet.group < Doorbell::kGroups && packet.member < Doorbell::kMembers &&
           (!has_doorbell(packet) || packet.window > 0) &&
           (packet.kind != memory ||
            (std::has_single_bit(bulk) && bulk >= kLeastBulkBytes && bulk <= kBulkBytes));
}

void check(const Packet& packet, size_t size) {
    if (packet.magic != kMagic) fail(EPROTO, "the peer does not speak ibx's shared-memory protocol");
    if (packet.version != kVersion) {
        fail(EPROTO, "the peer has version ", packet.version, " of the shared-memory layout, not ", kVersion,
             "; run the same release of ibx on both sides");
    }
    if (size != sizeof packet || !is_valid(packet)) fail(EPROTO, "the peer's handshake is malformed");
}

} // namespace

bool send_handshake(const Socket& socket, const Handshake& handshake, std::span<const int> fds) {
    if (handshake.greeting.size() > kMaxGreeting) fail(FI_EINVAL, "the greeting is too long");
    Packet packet{.magic = kMagic,
                  .version = kVersion,
                  .kind = handshake.kind,
                  .group = handshake.group,
                  .member = handshake.member,
                  .window = handshake.window,
                  .bulk_bytes = handshake.bulk_bytes,
                  .canary = handshake.canary,
                  .source = encode(handshake.source),
                  .destination = encode(handshake.destination),
                  .greeting_size = static_cast<uint16_t>(handshake.greeting.size())};
    std::copy(handshake.greeting.begin(), handshake.greeting.end(), packet.greeting);
    return socket.send(std::as_bytes(std::span(&packet, 1)), fds);
}

std::optional<ReceivedHandshake> receive_handshake(const Socket& socket) {
    Packet packet{};
    const std::optional<Socket::Received> received =
        socket.receive(std::as_writable_bytes(std::span(&packet, 1)), Socket::kMaxFds);
    if (!received) return std::nullopt;
    if (received->ended) fail(FI_ECONNREFUSED, "the peer closed the connection during the handshake");
    check(packet, received->size);

    ReceivedHandshake handshake{{.kind = packet.kind,
                                 .source = decode(packet.source),
                                 .destination = decode(packet.destination),
                                 .greeting = {packet.greeting, packet.greeting + packet.greeting_size},
                                 .group = packet.group,
                                 .member = packet.member,
                                 .window = packet.window,
                                 .bulk_bytes = packet.bulk_bytes,
                                 .canary = packet.canary}};
    if (has_doorbell(packet))
        handshake.doorbell = Doorbell(map_sealed(received->fds[0].get(), Doorbell::kBytes));
    if (packet.kind == Handshake::Kind::memory)
        handshake.segment = map_sealed(received->fds[1].get(), segment_bytes(packet.bulk_bytes));
    return handshake;
}

} // namespace ibx::shm
