#pragma once

#include <hwloc.h>

#include <optional>
#include <string>
#include <utility>

#include "support/handles.h"

namespace ibx::info {

// The least that holds two PCI devices. Nearer comes first.
enum class Span { pci_switch, host_bridge, numa_node, machine, unknown };

struct PciDistance {
    bool operator==(const PciDistance&) const = default;
    bool operator<(const PciDistance& other) const {
        return std::pair(span, bridges) < std::pair(other.span, other.bridges);
    }

    Span span = Span::unknown;
    unsigned bridges = 0; // between the two
};

// The machine with its PCI bridges, which the provider's own topology leaves out to start sooner. Addresses
// are as in "0000:1B:00.0".
class PciTree {
public:
    PciTree();

    std::optional<unsigned> node_of(const std::string& address) const;
    PciDistance distance(const std::string& one, const std::string& other) const;

private:
    hwloc_obj_t find(const std::string& address) const;

    Handle<hwloc_topology, hwloc_topology_destroy> topology_; // null if hwloc has failed
};

} // namespace ibx::info
