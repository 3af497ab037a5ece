#pragma once

#include <string>
#include <vector>

#include "support/net/address.h"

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

// Empty, or false, where a sandbox forbids listing the interfaces.
std::vector<InterfaceAddress> visible_interface_addresses();
bool is_seen_on_an_interface(const Address& address);

// The address from which the kernel's routes would reach this one, if they do. No packet is sent.
std::optional<Address> routed_source(const Address& destination);

} // namespace ibx
