#include "support/interfaces.h"

#include <ifaddrs.h>

#include <algorithm>
#include <bit>

#include "support/failure.h"
#include "support/handles.h"

namespace ibx {
namespace {

unsigned prefix_length_of(const sockaddr* netmask) {
    unsigned length = 0;
    for (const uint8_t byte : Address::from(netmask).value_or(Address()).ip()) length += std::popcount(byte);
    return length;
}

} // namespace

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

bool is_on_an_interface(const Address& address) try {
    const std::vector<InterfaceAddress> all = interface_addresses();
    return std::any_of(all.begin(), all.end(),
                       [&](const InterfaceAddress& own) { return own.address.same_host(address); });
} catch (const Failure&) {
    return false;
}

} // namespace ibx
