#pragma once

#include <string>
#include <vector>

#include "support/net/interfaces.h"

// From IP addresses to the names of abstract Unix sockets.
namespace ibx::shm {

Address loopback(sa_family_t family);

std::string socket_name(const Address& address);

// What a connector's socket is called. As in TCP, its port need be unique only among one listener's callers.
std::string socket_name(const Address& local, const Address& listener);

// The addresses at which a listener would serve `remote`, best first.
std::vector<Address> addresses_serving(const Address& remote, const Address& local);

} // namespace ibx::shm
