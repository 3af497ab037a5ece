#pragma once

#include <string>
#include <vector>

#include "support/address.h"

// The IP addresses of this network namespace.
namespace ibx {

struct InterfaceAddress {
    Address address; // with port 0
    std::string interface;
    unsigned prefix_length;
};

// The 127.x.y.z that differs between hosts, boots and network namespaces. x is never 0.
Address host_address();

// Whether it names whichever host uses it. Any other loopback address is the host_address() of one host.
bool means_here(const Address& address);

// Both throw Failure.
std::vector<InterfaceAddress> interface_addresses();
bool is_on_an_interface(const Address& address);

// False too where a sandbox forbids listing the interfaces.
bool is_seen_on_an_interface(const Address& address);

} // namespace ibx
