#include "link/shm/names.h"

#include <sys/stat.h>
#include <unistd.h>

#include <fstream>

#include "support/interfaces.h"
#include "support/text.h"

namespace ibx::shm {
namespace {

// Not std::hash, which may differ between two builds that must agree.
uint32_t fnv1a(std::string_view text) {
    uint32_t hash = 2166136261;
    for (const char letter : text) hash = (hash ^ static_cast<uint8_t>(letter)) * 16777619;
    return hash;
}

// Any other loopback address may be the host_address() of another host.
bool means_here(const Address& address) {
    return address.is_any() || (address.is_loopback() && address.ip()[1] == 0);
}

} // namespace

Address host_address() {
    std::string boot_id;
    std::ifstream("/proc/sys/kernel/random/boot_id") >> boot_id;
    struct stat network_namespace {};
    stat("/proc/thread-self/ns/net", &network_namespace);

    const uint32_t hash = fnv1a(concat(boot_id, "/", network_namespace.st_ino));
    const auto octet = [&](uint32_t divisor) { return static_cast<uint8_t>(1 + hash / divisor % 254); };
    return {AF_INET, {IN_LOOPBACKNET, octet(254 * 254), octet(254), octet(1)}, 0};
}

Address loopback(sa_family_t family) {
    if (family == AF_INET) return {AF_INET, {IN_LOOPBACKNET, 0, 0, 1}, 0};
    Address::Ip ip{};
    ip.back() = 1;
    return {AF_INET6, ip, 0};
}

std::string socket_name(const Address& address) {
    return '\0' +
           concat("ibx/", geteuid(), "/", address.is_any() ? "any" : address.host(), "/", address.port());
}

std::vector<Address> addresses_serving(const Address& remote, const Address& local) {
    const Address wildcard = Address::any(remote.family()).with_port(remote.port());
    if (means_here(remote)) {
        const Address plain = remote.is_any() ? loopback(remote.family()).with_port(remote.port()) : remote;
        return {plain, wildcard, host_address().with_port(remote.port())};
    }
    const bool here = remote.same_host(local) ||
                      (remote.is_loopback() ? remote.same_host(host_address()) : is_on_an_interface(remote));
    if (here) return {remote, wildcard};
    return {remote};
}

} // namespace ibx::shm
