#include "support/net/address.h"

#include <arpa/inet.h>

#include <bit>
#include <cstring>
#include <utility>

#include "support/text.h"

namespace ibx {

namespace {

// sin_zero holds 48 bits below a check value, which tells them from whatever a program has left there. They
// are a token, or under the other check a 32-bit token and the high 16 bits of a QP number. sin6_flowinfo has
// room for a 32-bit token and no check.
constexpr int kTokenBits = 48;
constexpr uint64_t kTokenMask = (uint64_t{1} << kTokenBits) - 1;
constexpr uint64_t kCheckOfLocator = uint64_t{0x5bd1} << kTokenBits;

// Stands above a QP number in a 32-bit field. No interface has so high an index.
constexpr uint32_t kLocatorMark = 0xb1000000;
constexpr uint32_t kQpNumMask = 0xffffff;

constexpr uint64_t kTcpServiceIds = 0x01060000; // as rdma_cm makes one of a port

uint64_t with_check(uint64_t token) { return token | (token * 0x9e3779b97f4a7c15 & ~kTokenMask); }

uint32_t qp_num_in(uint32_t field) { return (field & ~kQpNumMask) == kLocatorMark ? field & kQpNumMask : 0; }

} // namespace

Address::Address(sa_family_t family, const Ip& ip, uint16_t port) {
    v6_.sin6_family = family;
    v6_.sin6_port = htons(port);
    if (family == AF_INET) {
        std::memcpy(&v4_.sin_addr, ip.data(), sizeof v4_.sin_addr);
    } else {
        std::memcpy(&v6_.sin6_addr, ip.data(), sizeof v6_.sin6_addr);
    }
}

std::optional<Address> Address::from(const void* socket_address, size_t size) {
    if (!socket_address || size < sizeof(sockaddr_in)) return std::nullopt;
    SocketName name{};
    std::memcpy(&name.v4, socket_address, sizeof name.v4);
    const sa_family_t family = name.v4.sin_family;
    if (family == AF_INET) return from_ipv4(name.v4);
    if (family == AF_IB && size >= sizeof name.ib) {
        std::memcpy(&name.ib, socket_address, sizeof name.ib);
        return from_ib(name.ib);
    }
    if (family != AF_INET6 || size < sizeof(sockaddr_in6)) return std::nullopt;
    Address address;
    std::memcpy(&address.v6_, socket_address, sizeof(sockaddr_in6));
    const Token token{std::exchange(address.v6_.sin6_flowinfo, 0)};
    return address.with_token(token);
}

Address Address::from_ipv4(const sockaddr_in& name) {
    Address address;
    std::memcpy(&address.v6_, &name, offsetof(sockaddr_in, sin_zero));
    const auto spare_bytes = std::bit_cast<uint64_t>(name.sin_zero);
    const uint64_t content = spare_bytes & kTokenMask;
    if (spare_bytes == with_check(content)) return address.with_token(Token(content));
    if (spare_bytes != (with_check(content) ^ kCheckOfLocator)) return address;
    const auto qp_num = uint32_t(content >> 32 << 8 | (address.port() & 0xff));
    return address.with_locator({qp_num}).with_token(Token(content));
}

Address Address::from_ib(const SockaddrIb& name) {
    const Address address(AF_IB, name.gid, uint16_t(be64toh(name.service_id)));
    const uint64_t scope = be64toh(name.scope_id);
    const uint32_t marked = be32toh(name.flowinfo);
    if ((marked & ~kQpNumMask) != kLocatorMark) return address;
    return address.with_locator({qp_num_in(marked), uint16_t(scope), be16toh(name.pkey)})
        .with_token(Token(scope >> 16));
}

Address Address::with_token(Token token) const {
    const bool is_short = family() == AF_INET6 || (family() == AF_INET && locator());
    Address changed = *this;
    changed.token_low_ = uint32_t(token);
    changed.token_high_ = is_short ? 0 : uint16_t(uint64_t(token) >> 32);
    return changed;
}

Address Address::with_context(uint8_t context) const {
    Address changed = *this;
    changed.v6_.sin6_family = family() | context << 8;
    return changed;
}

Locator Address::locator() const {
    return {qp_num_in(v6_.sin6_scope_id), lid_, uint16_t(family() == AF_IB ? v6_.sin6_flowinfo : 0)};
}

Address Address::with_locator(const Locator& locator) const {
    if (!locator && !this->locator()) return *this;
    Address changed = *this;
    changed.v6_.sin6_scope_id = locator ? kLocatorMark | (locator.qp_num & kQpNumMask) : 0;
    if (family() == AF_IB) {
        changed.lid_ = locator.lid;
        changed.v6_.sin6_flowinfo = locator.pkey;
    }
    return changed.with_token(token());
}

bool Address::name_holds_locator() const {
    return locator() && (family() != AF_INET || uint8_t(port()) == uint8_t(locator().qp_num));
}

// libfabric prints the low byte of a sockaddr_ib's scope, so the LID stands there and not the token.
SocketName Address::name() const {
    const auto secret = uint64_t(token());
    const Locator where = locator();
    if (family() == AF_IB) {
        return {.ib = {.family = AF_IB,
                       .pkey = htobe16(where.pkey),
                       .flowinfo = secret || where ? htobe32(kLocatorMark | where.qp_num) : 0,
                       .gid = ip(),
                       .service_id = htobe64(kTcpServiceIds | port()),
                       .service_id_mask = UINT64_MAX,
                       .scope_id = htobe64(secret << 16 | where.lid)}};
    }
    if (family() != AF_INET) {
        SocketName marked{.v6 = v6_};
        marked.v6.sin6_family = family();
        marked.v6.sin6_flowinfo = uint32_t(secret);
        return marked;
    }
    const uint64_t spare_bytes =
        name_holds_locator() ? with_check(secret | uint64_t{where.qp_num} >> 8 << 32) ^ kCheckOfLocator
                             : with_check(secret);
    SocketName marked{.v4 = v4_};
    marked.v4.sin_family = AF_INET;
    std::memcpy(marked.v4.sin_zero, &spare_bytes, sizeof spare_bytes);
    return marked;
}

Address::Ip Address::ip() const {
    Ip ip{};
    if (family() == AF_INET) {
        std::memcpy(ip.data(), &v4_.sin_addr, sizeof v4_.sin_addr);
    } else {
        std::memcpy(ip.data(), &v6_.sin6_addr, sizeof v6_.sin6_addr);
    }
    return ip;
}

bool Address::is_loopback() const {
    if (family() == AF_INET) return ip()[0] == IN_LOOPBACKNET;
    return family() == AF_INET6 && IN6_IS_ADDR_LOOPBACK(&v6_.sin6_addr);
}

Address Address::with_port(uint16_t port) const {
    Address changed = *this;
    changed.v6_.sin6_port = htons(port);
    return changed;
}

Address Address::with_scope_of(const Address& local) const {
    Address changed = *this;
    if (is_link_local() && local.family() == AF_INET6 && !locator() && !local.locator())
        changed.v6_.sin6_scope_id = local.v6_.sin6_scope_id;
    return changed;
}

std::string Address::host() const {
    char text[INET6_ADDRSTRLEN] = "none";
    if (valid()) inet_ntop(family() == AF_INET ? AF_INET : AF_INET6, ip().data(), text, sizeof text);
    return text;
}

std::string Address::text() const {
    const bool has_colons = family() == AF_INET6 || family() == AF_IB;
    const std::string socket = has_colons ? concat("[", host(), "]:", port()) : concat(host(), ":", port());
    return context() == 0 ? socket : concat(socket, "/", unsigned{context()});
}

uint8_t family_code(sa_family_t family) { return family == AF_INET ? 4 : family == AF_IB ? 27 : 6; }

sa_family_t family_of_code(unsigned code) {
    for (const sa_family_t family : {AF_INET, AF_INET6, AF_IB}) {
        if (code == family_code(family)) return family;
    }
    return AF_UNSPEC;
}

} // namespace ibx

size_t std::hash<ibx::Address>::operator()(const ibx::Address& address) const noexcept {
    const ibx::Address::Ip ip = address.ip();
    const std::string_view bytes(reinterpret_cast<const char*>(ip.data()), ip.size());
    return std::hash<std::string_view>{}(bytes) + address.port() + size_t{address.context()} * 0x9e3779b1;
}
