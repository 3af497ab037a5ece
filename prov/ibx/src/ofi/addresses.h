#pragma once

#include <rdma/fabric.h>

#include <vector>

#include "link/device.h"

// libfabric's ways of naming an address.
namespace ibx::ofi {

// AF_UNSPEC if several will do. Throws FI_ENODATA if the format is not ours.
sa_family_t family_of_format(uint32_t format);
uint32_t format_of_family(sa_family_t family);
bool format_needs_ip(uint32_t format); // of either version

// The addresses of a host name, a number, or a string such as fi_sockaddr_in://192.0.2.1:7; IPv4 first.
// With no node, the wildcard. Empty if there are none, or if such a string comes with a service.
std::vector<Address> resolve(const char* node, const char* service, sa_family_t family, bool numeric = false);

std::string address_string(const Address& address); // "fi_sockaddr_in://192.0.2.1:7"

// The info's source address, or else the port's.
Address source_address(const fi_info& info, const Port& port);

// Throws Failure unless an endpoint could have this address now. Gives it with a port, but leaves it free.
Address check_source(const Port& port, const Address& address, const Settings& settings);

// As copy_out(), with the address's token and locator.
int copy_name_out(const Address& address, void* to, size_t* size);

// Replaces one of an fi_info's addresses, which libfabric frees.
void set_address(void*& field, size_t& size, const Address& address);

} // namespace ibx::ofi
