#pragma once

#include "link/drivers.h"
#include "link/port_choice.h"
#include "memory/topology.h"

// Ports as libfabric sees them: a domain each, with a name and addresses.
namespace ibx {

std::string fabric_name(const Port& port); // its subnet, so that ports that reach each other share it

// For fi_getinfo: the adapter ports to choose from, and the port to offer if none of them fits. Shared memory
// alone would capture a job that needs a network, so that must be asked for. The first throws Failure.
std::vector<Port> offered_ports(const std::optional<std::string>& domain, const Settings& settings);
std::optional<Port> fallback_port(bool ibx_is_named, const Settings& settings);

// Those of adapter_ports() that FI_IBX_DEVICES allows. Throws Failure.
std::vector<Port> allowed_ports(const Settings& settings);

// Throws Failure if there is no such domain.
Port find_port(const char* domain, const Settings& settings);

Locality locate(const Port& port);

// The address that the port goes by. With AF_UNSPEC, IPv4 is preferred.
std::optional<Address> default_address(const Port& port, sa_family_t family);

// The address itself, or the port's if it is the wildcard, which no peer could dial.
Address public_name(const Port& port, const Address& bound);

} // namespace ibx
