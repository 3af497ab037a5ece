#pragma once

#include <tuple>

#include "link/device.h"

// Which of a host's adapter ports a job uses. Nothing here depends on the calling thread, so all ranks on
// hosts that are alike agree.
namespace ibx {

// Leaves the ports that the list allows, each with the addresses that it allows. Throws a Failure that tells
// what there is, if an item matches nothing or no usable port is left.
std::vector<Port> select_ports(const std::vector<Port>& ports, const DeviceList& list);

// The port once for each of its interfaces, such as VLANs and partitions, with the addresses of that one. The
// interface of its first address comes first.
std::vector<Port> split_by_interface(const Port& port);

// The subnet of the port's first address, which it must have.
inline Subnet subnet_of(const Port& port) { return {port.addresses.front(), port.prefix_length}; }

inline bool has_address(const Port& port, const Address& address) {
    return std::any_of(port.addresses.begin(), port.addresses.end(),
                       [&](const Address& own) { return own.same_host(address); });
}

// Orders ports by the network that they are on. Smaller is better, and ports that are equal form one network.
struct NetworkRank {
    explicit NetworkRank(const Port& port);

    bool without_rdma_cm;
    bool link_local = false; // it has no address but the one that every interface gets
    int transport;
    int64_t slowness;
    bool ipv6 = false;
    Address::Ip subnet{};
    std::string link; // link-local addresses and default GIDs share a subnet, whatever their cables lead to

    auto key() const {
        return std::tie(without_rdma_cm, link_local, transport, slowness, ipv6, subnet, link);
    }
    bool operator<(const NetworkRank& other) const { return key() < other.key(); }
    bool operator==(const NetworkRank&) const = default;
};

} // namespace ibx
