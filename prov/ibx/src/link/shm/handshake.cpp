#include "link/shm/handshake.h"

#include <algorithm>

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
    uint16_t window;
    uint16_t greeting_size;
    WireAddress source;
    WireAddress destination;
    std::byte greeting[60];
    Canary canary;
};
static_assert(sizeof(Packet) == 128 && sizeof Packet::greeting >= kMaxGreeting);

void check(const Packet& packet, size_t size) {
    using enum Handshake::Kind;
    if (packet.magic != kMagic) fail(EPROTO, "the peer does not speak ibx's shared-memory protocol");
    if (packet.version != kVersion) {
        fail(EPROTO, "the peer has version ", packet.version, " of the shared-memory layout, not ", kVersion,
             "; run the same release of ibx on both sides");
    }
    const bool opens = packet.kind == connect || packet.kind == accept;
    const bool sound = opens ? packet.group < Doorbell::kGroups && packet.window > 0 : packet.kind == reject;
    if (!sound || size != sizeof packet || packet.greeting_size > kMaxGreeting) {
        fail(EPROTO, "the peer's handshake is malformed");
    }
}

} // namespace

bool send_handshake(const Socket& socket, const Handshake& handshake, std::span<const int> fds) {
    if (handshake.greeting.size() > kMaxGreeting) fail(FI_EINVAL, "the greeting is too long");
    Packet packet{.magic = kMagic,
                  .version = kVersion,
                  .kind = handshake.kind,
                  .group = handshake.group,
                  .window = handshake.window,
                  .greeting_size = static_cast<uint16_t>(handshake.greeting.size()),
                  .source = encode(handshake.source),
                  .destination = encode(handshake.destination),
                  .canary = handshake.canary};
    std::copy(handshake.greeting.begin(), handshake.greeting.end(), packet.greeting);
    return socket.send(std::as_bytes(std::span(&packet, 1)), fds);
}

std::optional<ReceivedHandshake> receive_handshake(const Socket& socket) {
    Packet packet{};
    const std::optional<Socket::Received> received =
        socket.receive(std::as_writable_bytes(std::span(&packet, 1)));
    if (!received) return std::nullopt;
    if (received->size == 0) fail(FI_ECONNREFUSED, "the peer closed the connection during the handshake");
    check(packet, received->size);

    ReceivedHandshake handshake{{.kind = packet.kind,
                                 .group = packet.group,
                                 .window = packet.window,
                                 .canary = packet.canary,
                                 .source = decode(packet.source),
                                 .destination = decode(packet.destination),
                                 .greeting = {packet.greeting, packet.greeting + packet.greeting_size}}};
    if (packet.kind != Handshake::Kind::reject) {
        handshake.doorbell = Doorbell(map_sealed(received->fds[0], Doorbell::kBytes));
    }
    if (packet.kind == Handshake::Kind::connect)
        handshake.segment = map_sealed(received->fds[1], kSegmentBytes);
    return handshake;
}

} // namespace ibx::shm
