#pragma once

#include <string>
#include <vector>

#include "support/interfaces.h"

// From IP addresses to the names of abstract Unix sockets.
namespace ibx::shm {

Address loopback(sa_family_t family);

std::string socket_name(const Address& address);

// The addresses at which a listener would serve `remote`, best first.
std::vector<Address> addresses_serving(const Address& remote, const Address& local);

} // namespace ibx::shm
