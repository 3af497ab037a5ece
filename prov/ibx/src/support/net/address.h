#pragma once

#include <netinet/in.h>

#include <array>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>

// The socket address that names an endpoint.
namespace ibx {

// The secret in the name of an endpoint whose port ibx chose. It has no text form, so that it cannot be
// logged.
enum class Token : uint64_t { none = 0 };

// Where a process that does without rdma_cm takes connection requests.
struct Locator {
    uint32_t qp_num = 0; // 24 bits; 0 if the process uses rdma_cm
    uint16_t lid = 0;    // these two on InfiniBand only
    uint16_t pkey = 0;

    explicit operator bool() const { return qp_num != 0; }
    bool operator==(const Locator&) const = default;
};

constexpr size_t kMostContexts = 16; // of a scalable endpoint

// The layout of sockaddr_ib, which only the verbs headers declare. All but the family is big-endian.
struct SockaddrIb {
    sa_family_t family;
    uint16_t pkey;
    uint32_t flowinfo;
    std::array<uint8_t, 16> gid;
    uint64_t service_id;
    uint64_t service_id_mask;
    uint64_t scope_id;
};

// A socket address as the application gets it.
union SocketName {
    sockaddr_in v4;
    sockaddr_in6 v6;
    SockaddrIb ib;
};

// An IPv4 address, an IPv6 address or an InfiniBand GID, with a port. An IPv6 scope is carried along but
// never compared, since it means something on one host only. So are a locator, and a token, which only name()
// gives out.
class Address {
public:
    using Ip = std::array<uint8_t, 16>; // or a GID; IPv4 uses the first four bytes

    Address() = default;
    Address(sa_family_t family, const Ip& ip, uint16_t port);

    // Gives nothing unless `size` bytes hold a whole sockaddr_in, sockaddr_in6 or sockaddr_ib.
    static std::optional<Address> from(const void* socket_address, size_t size = sizeof(SocketName));
    static Address any(sa_family_t family) { return {family, {}, 0}; }

    // For the kernel, so only of an IP address with no context.
    const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&v6_); }
    socklen_t size() const {
        return family() == AF_INET ? sizeof v4_ : family() == AF_IB ? sizeof(SockaddrIb) : sizeof v6_;
    }
    sa_family_t family() const { return uint8_t(v6_.sin6_family); }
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

    Token token() const { return Token(token_low_ | uint64_t{token_high_} << 32); }
    // Keeps as many bits of the token as this kind of address has room for.
    Address with_token(Token token) const;

    // Which of a scalable endpoint's contexts is meant. It tells peers apart, and no link sees it.
    uint8_t context() const { return v6_.sin6_family >> 8; }
    Address with_context(uint8_t context) const;

    Locator locator() const;
    Address with_locator(const Locator& locator) const;
    // An IPv4 name has no room for the low byte of the QP number, so its port must end in that byte.
    bool name_holds_locator() const;

    // The socket address for the application, size() bytes long, with the token and the locator in its spare
    // bytes.
    SocketName name() const;

    std::string host() const; // "192.0.2.1"
    std::string text() const; // "192.0.2.1:7", "[2001:db8::1]:7", and "192.0.2.1:7/3" with a context

    bool operator==(const Address& other) const {
        return same_host(other) && port() == other.port() && context() == other.context();
    }

private:
    static Address from_ipv4(const sockaddr_in& name);
    static Address from_ib(const SockaddrIb& name);

    // A GID stands where an IPv6 address does, with its P_Key in sin6_flowinfo. In every family, a locator's
    // QP number takes the place of the scope, and the context is the family's high byte.
    union {
        sockaddr_in v4_;
        sockaddr_in6 v6_{};
    };
    uint32_t token_low_ = 0;
    uint16_t token_high_ = 0;
    uint16_t lid_ = 0;
};

// How the wire gives a family: as 4, 6, or 27 for InfiniBand. Any other code gives AF_UNSPEC.
uint8_t family_code(sa_family_t family);
sa_family_t family_of_code(unsigned code);

inline void append(std::string& text, const Address& address) { text += address.text(); }

} // namespace ibx

template <>
struct std::hash<ibx::Address> {
    size_t operator()(const ibx::Address& address) const noexcept;
};
