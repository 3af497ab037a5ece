// LIDs, GIDs, P_Keys and address handles: how a packet finds its port.
#pragma once

#include <array>
#include <memory>

#include "sim/device.h"

namespace ibx::sim {

using Grh = std::array<std::byte, sizeof(ibv_grh)>;

std::vector<ibv_gid_entry> make_gid_table(const Adapter& adapter);
int gid_table_length(const Adapter& adapter);

// The GID by which rdma_cm knows an IP address of this adapter.
const ibv_gid_entry& gid_for(const Adapter& adapter, const sockaddr& address);
uint16_t pkey_index_for(const Adapter& adapter, const sockaddr& address);
// The address vector that rdma_cm works out for two IP addresses.
ibv_ah_attr path_between(const Adapter& from, const sockaddr& source, const Adapter& to,
                         const sockaddr& destination, uint8_t type_of_service);

// The error that the kernel refuses this address vector with, or 0.
int path_error(const Adapter& from, const ibv_ah_attr& path);
bool leads_to(const ibv_ah_attr& path, const Adapter& to);
// They name one partition, and at least one is a full member's.
bool pkeys_match(uint16_t one, uint16_t other);
// What precedes a datagram's payload in a receive buffer.
Grh make_grh(const Adapter& from, const ibv_ah_attr& path);

// A work request holds this until it has been carried out. Null unless the handle is live and of that domain.
std::shared_ptr<const ibv_ah_attr> path_of(const ibv_ah* handle, const ibv_pd* domain);

} // namespace ibx::sim
