#include "protocol/hello.h"

#include "protocol/frame.h"
#include "support/failure.h"
#include "support/log.h"

namespace ibx {
namespace {

constexpr uint8_t kVerdictMask = 3;
constexpr uint8_t kConnectedEndpoint = 4;
constexpr uint8_t kOneSided = 8;

struct Opening {
    uint8_t version;
    uint8_t flags; // unknown bits are features of later versions, and are ignored
};

struct Identity {
    uint64_t incarnation;
    uint32_t serial;
    uint16_t port;
    uint8_t ip_version;
    uint8_t reserved;
    Address::Ip ip;
};
static_assert(sizeof(Identity) == 32 && sizeof(Opening) + kMaxConnectionData == kMaxGreeting);

} // namespace

std::vector<std::byte> Hello::encode() const {
    std::vector<std::byte> greeting(sizeof(Opening) + (connected_endpoint ? data.size() : sizeof(Identity)));
    FrameWriter writer(greeting.data());
    writer.put(
        Opening{wire::kVersion, uint8_t(uint8_t(verdict) | (connected_endpoint ? kConnectedEndpoint : 0) |
                                        (one_sided ? kOneSided : 0))});
    if (connected_endpoint) {
        writer.put_bytes(data);
    } else {
        writer.put(Identity{incarnation, serial, name.port(), uint8_t(name.family() == AF_INET ? 4 : 6), 0,
                            name.ip()});
    }
    return greeting;
}

Hello Hello::decode(Bytes greeting) {
    if (greeting.size() > kMaxGreeting) violation("a hello is too long");
    FrameReader reader(greeting);
    const auto [version, flags] = reader.take<Opening>();
    if (version != wire::kVersion) {
        fail(EPROTO, "it speaks version ", version, " of the protocol and this process version ",
             wire::kVersion, "; install the same release of ibx on both");
    }
    Hello hello{.connected_endpoint = (flags & kConnectedEndpoint) != 0,
                .one_sided = (flags & kOneSided) != 0,
                .verdict = Verdict(flags & kVerdictMask)};
    if (hello.connected_endpoint) {
        hello.data.assign(reader.rest().begin(), reader.rest().end());
        return hello;
    }
    const auto identity = reader.take<Identity>();
    if (identity.ip_version != 4 && identity.ip_version != 6)
        violation("a hello names an unknown kind of address");
    hello.name = Address(identity.ip_version == 4 ? AF_INET : AF_INET6, identity.ip, identity.port);
    hello.incarnation = identity.incarnation;
    hello.serial = identity.serial;
    return hello;
}

std::optional<Hello> screen(Request& request, bool connected_endpoint) try {
    Hello hello = Hello::decode(request.greeting());
    if (hello.connected_endpoint == connected_endpoint) return hello;
    fail(EPROTO, kOtherEndpointType);
} catch (const Failure& failure) {
    log::error("refused a connection from ", request.remote_address(), ": ", failure.what());
    request.reject(
        Hello{.connected_endpoint = connected_endpoint, .verdict = Hello::Verdict::refused}.encode());
    return std::nullopt;
}

} // namespace ibx
