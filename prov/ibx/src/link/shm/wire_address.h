#pragma once

#include "support/net/address.h"

// An address and port in the fixed 20 bytes that the shm handshake and the proxy use.
namespace ibx::shm {

struct WireAddress {
    uint16_t ip_version; // a family_code(), or 0 for no address
    uint16_t port;
    Address::Ip ip;
};

inline WireAddress encode(const Address& address) {
    if (!address.valid()) return {};
    return {family_code(address.family()), address.port(), address.ip()};
}

inline Address decode(const WireAddress& address) {
    const sa_family_t family = family_of_code(address.ip_version);
    return family == AF_UNSPEC ? Address() : Address(family, address.ip, address.port);
}

} // namespace ibx::shm
