#include "support/net/interfaces.h"

#include <ifaddrs.h>
#include <sys/stat.h>

#include <algorithm>
#include <bit>
#include <fstream>

#include "support/failure.h"
#include "support/handles.h"

namespace ibx {
namespace {

unsigned prefix_length_of(const sockaddr* netmask) {
    unsigned length = 0;
    for (const uint8_t byte : Address::from(netmask).value_or(Address()).ip()) length += std::popcount(byte);
    return length;
}

// Not std::hash, which may differ between two builds that must agree.
uint32_t fnv1a(std::string_view text) {
    uint32_t hash = 2166136261;
    for (const char letter : text) hash = (hash ^ static_cast<uint8_t>(letter)) * 16777619;
    return hash;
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

bool means_here(const Address& address) {
    return address.is_any() || (address.is_loopback() && address.ip()[1] == 0);
}

std::vector<InterfaceAddress> interface_addresses() {
    ifaddrs* first = nullptr;
    checked(getifaddrs(&first), "listing network interfaces");
    const Handle<ifaddrs, freeifaddrs> list(first);
    std::vector<InterfaceAddress> found;
    for (const ifaddrs* entry = first; entry; entry = entry->ifa_next) {
        if (const std::optional<Address> address = Address::from(entry->ifa_addr))
            found.push_back({address->with_port(0), entry->ifa_name, prefix_length_of(entry->ifa_netmask)});
    }
    return found;
}

bool is_on_an_interface(const Address& address) {
    const std::vector<InterfaceAddress> all = interface_addresses();
    return std::any_of(all.begin(), all.end(),
                       [&](const InterfaceAddress& own) { return own.address.same_host(address); });
}

std::vector<InterfaceAddress> visible_interface_addresses() try {
    return interface_addresses();
} catch (const Failure& failure) {
    if (failure.code() == ENOMEM || failure.code() == EMFILE) throw;
    return {};
}

std::optional<Address> routed_source(const Address& destination) {
    if (destination.family() == AF_IB) return std::nullopt;
    const UniqueFd probe(socket(destination.family(), SOCK_DGRAM | SOCK_CLOEXEC, 0));
    sockaddr_in6 source{};
    socklen_t size = sizeof source;
    if (connect(probe.get(), destination.get(), destination.size()) != 0 ||
        getsockname(probe.get(), reinterpret_cast<sockaddr*>(&source), &size) != 0) {
        return std::nullopt;
    }
    return Address::from(&source, size);
}

bool is_seen_on_an_interface(const Address& address) try {
    return is_on_an_interface(address);
} catch (const Failure&) {
    return false;
}

} // namespace ibx
