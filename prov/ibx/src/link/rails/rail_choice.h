#pragma once

#include "link/rails/wire.h"

// Which of a host's ports a domain uses beside its own, and in which order.
namespace ibx::rails {

Transport transport_of(const Port& port);
uint16_t gigabits_of(const Port& port);

inline bool is_same_port(const Port& port, const Port& other) {
    return port.device == other.device && port.number == other.number;
}

// Whether transfers may be striped over both. A much slower network is for management, or is older.
inline bool are_alike(unsigned gigabits, unsigned other) {
    return gigabits < 4 * other && other < 4 * gigabits;
}

// `home` and then the best of `all`: first those that are like it, the nearest ahead, and then the other
// networks by their rank.
std::vector<Port> choose_rails(const Port& home, std::vector<Port> all, const Settings& settings);

// The address by which other hosts reach the port, if it has one of that family that needs no scope.
std::optional<Address> rail_address(const Port& port, sa_family_t family);

} // namespace ibx::rails
