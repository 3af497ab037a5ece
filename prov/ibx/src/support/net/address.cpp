#include "support/net/address.h"

#include <arpa/inet.h>

#include <cstring>
#include <utility>

#include "support/text.h"

namespace ibx {

namespace {

// sin_zero holds a token below a check value, which tells it from whatever a program has left there.
// sin6_flowinfo has room for 32 bits and no check.
constexpr int kTokenBits = 48;
constexpr uint64_t kTokenMask = (uint64_t{1} << kTokenBits) - 1;

uint64_t with_check(uint64_t token) { return token | (token * 0x9e3779b97f4a7c15 & ~kTokenMask); }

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
    Address address;
    std::memcpy(&address.v6_, socket_address, offsetof(sockaddr_in, sin_zero));
    if (address.family() == AF_INET) {
        uint64_t spare_bytes;
        std::memcpy(&spare_bytes, static_cast<const char*>(socket_address) + offsetof(sockaddr_in, sin_zero),
                    sizeof spare_bytes);
        return spare_bytes == with_check(spare_bytes & kTokenMask) ? address.with_token(Token(spare_bytes))
                                                                   : address;
    }
    if (address.family() != AF_INET6 || size < sizeof(sockaddr_in6)) return std::nullopt;
    std::memcpy(&address.v6_, socket_address, sizeof(sockaddr_in6));
    const Token token{std::exchange(address.v6_.sin6_flowinfo, 0)};
    return address.with_token(token);
}

Address Address::with_token(Token token) const {
    Address changed = *this;
    changed.token_ =
        std::bit_cast<decltype(token_)>(uint64_t(token) & (family() == AF_INET ? kTokenMask : UINT32_MAX));
    return changed;
}

sockaddr_in6 Address::name() const {
    if (token() == Token::none) return v6_;
    Address marked = *this;
    if (family() == AF_INET) {
        const uint64_t spare_bytes = with_check(uint64_t(token()));
        std::memcpy(marked.v4_.sin_zero, &spare_bytes, sizeof spare_bytes);
    } else {
        marked.v6_.sin6_flowinfo = static_cast<uint32_t>(token());
    }
    return marked.v6_;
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
    return family() == AF_INET ? ip()[0] == IN_LOOPBACKNET : IN6_IS_ADDR_LOOPBACK(&v6_.sin6_addr);
}

Address Address::with_port(uint16_t port) const {
    Address changed = *this;
    changed.v6_.sin6_port = htons(port);
    return changed;
}

Address Address::with_scope_of(const Address& local) const {
    Address changed = *this;
    if (is_link_local() && local.family() == AF_INET6) changed.v6_.sin6_scope_id = local.v6_.sin6_scope_id;
    return changed;
}

std::string Address::host() const {
    char text[INET6_ADDRSTRLEN] = "none";
    if (valid()) inet_ntop(family(), ip().data(), text, sizeof text);
    return text;
}

std::string Address::text() const {
    return family() == AF_INET6 ? concat("[", host(), "]:", port()) : concat(host(), ":", port());
}

} // namespace ibx

size_t std::hash<ibx::Address>::operator()(const ibx::Address& address) const noexcept {
    const ibx::Address::Ip ip = address.ip();
    const std::string_view bytes(reinterpret_cast<const char*>(ip.data()), ip.size());
    return std::hash<std::string_view>{}(bytes) + address.port();
}
