#pragma once

#include "support/net/address.h"

// An IP address and port in the fixed 20 bytes that the shm handshake and the proxy use.
namespace ibx::shm {

struct WireAddress {
    uint16_t ip_version; // 4, 6, or 0 for no address
    uint16_t port;
    Address::Ip ip;
};

inline WireAddress encode(const Address& address) {
    if (!address.valid()) return {};
    return {static_cast<uint16_t>(address.family() == AF_INET ? 4 : 6), address.port(), address.ip()};
}

inline Address decode(const WireAddress& address) {
    if (address.ip_version != 4 && address.ip_version != 6) return {};
    return {static_cast<sa_family_t>(address.ip_version == 4 ? AF_INET : AF_INET6), address.ip, address.port};
}

} // namespace ibx::shm
