#pragma once

#include <netinet/in.h>

#include <array>
#include <bit>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>

// The socket address that names an endpoint.
namespace ibx {

// The secret in the name of an endpoint whose port ibx chose. It has no text form, so that it cannot be
// logged.
enum class Token : uint64_t { none = 0 };

// An IPv4 or IPv6 address with a port. An IPv6 scope is carried along but never compared, since it
// means something on one host only. So is a token, which only name() gives out.
class Address {
public:
    using Ip = std::array<uint8_t, 16>; // IPv4 uses the first four bytes

    Address() = default;
    Address(sa_family_t family, const Ip& ip, uint16_t port);

    // Gives nothing unless `size` bytes hold a whole sockaddr_in or sockaddr_in6.
    static std::optional<Address> from(const void* socket_address, size_t size = sizeof(sockaddr_in6));
    static Address any(sa_family_t family) { return {family, {}, 0}; }

    const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&v6_); }
    socklen_t size() const { return family() == AF_INET ? sizeof v4_ : sizeof v6_; }
    sa_family_t family() const { return v6_.sin6_family; }
    uint16_t port() const { return ntohs(v6_.sin6_port); }
    Ip ip() const;

    bool valid() const { return family() != AF_UNSPEC; }
    bool is_any() const { return ip() == Ip{}; }
    bool is_loopback() const;
    bool is_link_local() const { return family() == AF_INET6 && IN6_IS_ADDR_LINKLOCAL(&v6_.sin6_addr); }
    // Lower is likelier to be within a peer's reach: IPv4, then IPv6, then link-local.
    int reach_rank() const { return family() == AF_INET ? 0 : is_link_local() ? 2 : 1; }
    bool same_host(const Address& other) const { return family() == other.family() && ip() == other.ip(); }

    Address with_port(uint16_t port) const;
    Address with_scope_of(const Address& local) const;

    Token token() const { return std::bit_cast<Token>(token_); }
    // Keeps as many bits of the token as this kind of address has room for.
    Address with_token(Token token) const;
    // The socket address for the application, size() bytes long, with the token in its spare bytes.
    sockaddr_in6 name() const;

    std::string host() const; // "192.0.2.1"
    std::string text() const; // "192.0.2.1:7", "[2001:db8::1]:7"

    bool operator==(const Address& other) const { return same_host(other) && port() == other.port(); }

private:
    union {
        sockaddr_in v4_;
        sockaddr_in6 v6_{};
    };
    std::array<uint32_t, 2> token_{};
};

inline void append(std::string& text, const Address& address) { text += address.text(); }

} // namespace ibx

template <>
struct std::hash<ibx::Address> {
    size_t operator()(const ibx::Address& address) const noexcept;
};
