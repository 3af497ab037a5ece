#include "info/pci_tree.h"

#include <algorithm>
#include <vector>

namespace ibx::info {
namespace {

std::vector<hwloc_obj_t> lineage_of(hwloc_obj_t object) {
    std::vector<hwloc_obj_t> from_root;
    for (; object; object = object->parent) from_root.insert(from_root.begin(), object);
    return from_root;
}

bool is_bridge(hwloc_obj_t object) { return object->type == HWLOC_OBJ_BRIDGE; }

} // namespace

PciTree::PciTree() {
    hwloc_topology_t started;
    if (hwloc_topology_init(&started) != 0) return;
    topology_.reset(started);
    hwloc_topology_set_flags(started, HWLOC_TOPOLOGY_FLAG_INCLUDE_DISALLOWED);
    hwloc_topology_set_type_filter(started, HWLOC_OBJ_BRIDGE, HWLOC_TYPE_FILTER_KEEP_ALL);
    hwloc_topology_set_type_filter(started, HWLOC_OBJ_PCI_DEVICE, HWLOC_TYPE_FILTER_KEEP_ALL);
    if (hwloc_topology_load(started) != 0) topology_.reset();
}

hwloc_obj_t PciTree::find(const std::string& address) const {
    return topology_ ? hwloc_get_pcidev_by_busidstring(topology_.get(), address.c_str()) : nullptr;
}

std::optional<unsigned> PciTree::node_of(const std::string& address) const {
    hwloc_obj_t device = find(address);
    if (!device) return std::nullopt;
    const hwloc_const_nodeset_t nodes = hwloc_get_non_io_ancestor_obj(topology_.get(), device)->nodeset;
    if (hwloc_bitmap_iszero(nodes) ||
        hwloc_bitmap_isequal(nodes, hwloc_topology_get_topology_nodeset(topology_.get())))
        return std::nullopt;
    return hwloc_bitmap_first(nodes);
}

PciDistance PciTree::distance(const std::string& one, const std::string& other) const {
    const std::vector<hwloc_obj_t> first = lineage_of(find(one)), second = lineage_of(find(other));
    if (first.empty() || second.empty()) return {};
    const auto [only_first, only_second] = std::ranges::mismatch(first, second);
    const unsigned bridges = std::count_if(only_first, first.end(), is_bridge) +
                             std::count_if(only_second, second.end(), is_bridge);
    hwloc_obj_t shared = *std::prev(only_first);
    if (is_bridge(shared)) {
        const bool is_root = shared->attr->bridge.upstream_type == HWLOC_OBJ_BRIDGE_HOST;
        return {is_root ? Span::host_bridge : Span::pci_switch, bridges};
    }
    const std::optional<unsigned> node = node_of(one);
    return {node && node == node_of(other) ? Span::numa_node : Span::machine, bridges};
}

} // namespace ibx::info
