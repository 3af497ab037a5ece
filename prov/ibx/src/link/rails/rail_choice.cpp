#include "link/rails/rail_choice.h"

#include "link/port_choice.h"
#include "memory/topology.h"

namespace ibx::rails {

Transport transport_of(const Port& port) { return Transport(NetworkRank(port).transport); }

uint16_t gigabits_of(const Port& port) {
    return std::clamp<uint64_t>(port.bits_per_second / 1'000'000'000, 1, UINT16_MAX);
}

std::optional<Address> rail_address(const Port& port, sa_family_t family) {
    for (const Address& address : port.addresses) {
        if (address.family() == family && !address.is_link_local()) return address;
    }
    return std::nullopt;
}

std::vector<Port> choose_rails(const Port& home, std::vector<Port> all, const Settings& settings) {
    const auto is_home = [&](const Port& port) { return is_same_port(port, home); };
    // Each port prefers the next in the list, so that the ranks of a host do not all share one second rail.
    std::rotate(all.begin(), std::ranges::find_if(all, is_home), all.end());
    // iWARP confirms less than the others do, and a connection cannot change what it has promised.
    std::erase_if(all, [&](const Port& port) {
        return is_home(port) || !(rail_address(port, AF_INET) || rail_address(port, AF_INET6)) ||
               (transport_of(port) == Transport::iwarp) != (transport_of(home) == Transport::iwarp);
    });
    std::ranges::stable_sort(all, {}, [&](const Port& port) {
        const bool alike =
            transport_of(port) == transport_of(home) && are_alike(gigabits_of(port), gigabits_of(home));
        const unsigned distance =
            alike ? distance_from_caller(locate_adapter(port.device, port.interface)) : 0;
        return std::tuple(!port.up, !alike, distance, transport_of(port), -int(gigabits_of(port)));
    });
    all.insert(all.begin(), home);
    all.resize(std::min(all.size(), settings.rails.value_or(kMostRails)));
    return all;
}

} // namespace ibx::rails
