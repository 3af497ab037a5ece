#include "link/shm/names.h"

#include <unistd.h>

#include "support/text.h"

namespace ibx::shm {
namespace {

std::string name_part(const Address& address) {
    // A link-local IPv6 address and a GID look alike.
    return concat(address.family() == AF_IB ? "/gid/" : "/", address.is_any() ? "any" : address.host(), "/",
                  address.port());
}

} // namespace

Address loopback(sa_family_t family) {
    if (family == AF_INET) return {AF_INET, {IN_LOOPBACKNET, 0, 0, 1}, 0};
    Address::Ip ip{};
    ip.back() = 1;
    return {AF_INET6, ip, 0};
}

std::string socket_name(const Address& address) {
    return '\0' + concat("ibx/", geteuid(), name_part(address));
}

std::string socket_name(const Address& local, const Address& listener) {
    return socket_name(local) + name_part(listener);
}

std::vector<Address> addresses_serving(const Address& remote, const Address& local) {
    const Address wildcard = Address::any(remote.family()).with_port(remote.port());
    if (means_here(remote)) {
        const Address plain = remote.is_any() ? loopback(remote.family()).with_port(remote.port()) : remote;
        return {plain, wildcard, host_address().with_port(remote.port())};
    }
    const bool here = remote.same_host(local) || (remote.is_loopback() ? remote.same_host(host_address())
                                                                       : is_seen_on_an_interface(remote));
    if (here) return {remote, wildcard};
    return {remote};
}

} // namespace ibx::shm
