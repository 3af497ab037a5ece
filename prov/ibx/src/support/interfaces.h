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

// Throws Failure.
std::vector<InterfaceAddress> interface_addresses();

// False too where a sandbox forbids listing the interfaces.
bool is_on_an_interface(const Address& address);

} // namespace ibx
