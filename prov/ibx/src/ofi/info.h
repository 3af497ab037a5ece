#pragma once

#include <rdma/fabric.h>

#include "link/device.h"

// fi_getinfo(3): one entry for each endpoint type and port that meet the hints, the nearest port first.
namespace ibx::ofi {

int get_info(uint32_t version, const char* node, const char* service, uint64_t flags, const fi_info* hints,
             fi_info** result) noexcept;

// Sets the names, the NIC and the source address of an fi_info.
void place_on_port(fi_info& info, const Port& port, const Address& source);

} // namespace ibx::ofi
