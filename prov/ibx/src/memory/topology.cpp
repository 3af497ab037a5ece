#include "memory/topology.h"

#include <hwloc.h>
#include <sched.h>

#include <cstdio>
#include <mutex>

#include "support/handles.h"
#include "support/log.h"
#include "support/threads/fork.h"

namespace ibx {
namespace {

using Topology = Handle<hwloc_topology, hwloc_topology_destroy>;
using CpuSet = Handle<hwloc_bitmap_s, hwloc_bitmap_free>;

// Only nodes, CPUs and the devices that matter: every rank of a job pays for this at start-up.
Topology load() {
    hwloc_topology_t started;
    if (hwloc_topology_init(&started) != 0) return nullptr;
    Topology topology(started);
    // x86 discovery would move the calling thread over every CPU, and Linux lists PCI devices itself.
    for (const char* component : {"x86", "pci", "gl", "opencl", "cuda", "nvml", "rsmi", "levelzero"}) {
        hwloc_topology_set_components(started, HWLOC_TOPOLOGY_COMPONENTS_FLAG_BLACKLIST, component);
    }
    hwloc_topology_set_flags(started, HWLOC_TOPOLOGY_FLAG_INCLUDE_DISALLOWED);
    hwloc_topology_set_all_types_filter(started, HWLOC_TYPE_FILTER_KEEP_NONE);
    hwloc_topology_set_type_filter(started, HWLOC_OBJ_PACKAGE, HWLOC_TYPE_FILTER_KEEP_ALL);
    hwloc_topology_set_type_filter(started, HWLOC_OBJ_GROUP, HWLOC_TYPE_FILTER_KEEP_STRUCTURE);
    hwloc_topology_set_type_filter(started, HWLOC_OBJ_PCI_DEVICE, HWLOC_TYPE_FILTER_KEEP_IMPORTANT);
    hwloc_topology_set_type_filter(started, HWLOC_OBJ_OS_DEVICE, HWLOC_TYPE_FILTER_KEEP_IMPORTANT);
    if (hwloc_topology_load(started) == 0) return topology;
    log::warning("hwloc cannot describe this machine, so adapters and memory are not matched by NUMA node");
    return nullptr;
}

// Null if hwloc failed.
hwloc_topology_t machine() {
    struct Loaded {
        std::once_flag once;
        Topology topology;
    };
    auto& loaded = per_process<Loaded>();
    std::call_once(loaded.once, [&] { loaded.topology = load(); });
    return loaded.topology.get();
}

hwloc_obj_t pci_device_of(hwloc_obj_osdev_type_t type, const std::string& name) {
    for (hwloc_obj_t device = nullptr; (device = hwloc_get_next_osdev(machine(), device));) {
        if (device->attr->osdev.type != type || !device->name || name != device->name) continue;
        return hwloc_get_ancestor_obj_by_type(machine(), HWLOC_OBJ_PCI_DEVICE, device);
    }
    return nullptr;
}

std::optional<unsigned> node_of(hwloc_obj_t object) {
    const hwloc_const_nodeset_t nodes = hwloc_get_non_io_ancestor_obj(machine(), object)->nodeset;
    const bool everywhere = hwloc_bitmap_isequal(nodes, hwloc_topology_get_topology_nodeset(machine()));
    if (everywhere || hwloc_bitmap_iszero(nodes)) return std::nullopt;
    return hwloc_bitmap_first(nodes);
}

// As the firmware states it, or 0.
unsigned latency_between(hwloc_obj_t from, hwloc_obj_t to) {
    unsigned count = 1;
    hwloc_distances_s* matrix = nullptr;
    hwloc_distances_get_by_type(machine(), HWLOC_OBJ_NUMANODE, &count, &matrix,
                                HWLOC_DISTANCES_KIND_MEANS_LATENCY, 0);
    if (!matrix) return 0;
    hwloc_uint64_t there = 0, back = 0;
    hwloc_distances_obj_pair_values(matrix, from, to, &there, &back);
    hwloc_distances_release(machine(), matrix);
    return there;
}

hwloc_obj_t node_object(std::optional<unsigned> node) {
    return node && machine() ? hwloc_get_numanode_obj_by_os_index(machine(), *node) : nullptr;
}

} // namespace

std::string PciAddress::text() const {
    char text[16];
    std::snprintf(text, sizeof text, "%04x:%02x:%02x.%x", domain, bus, device, function);
    return text;
}

Locality locate_adapter(const std::string& device, const std::string& interface) {
    if (!machine()) return {};
    hwloc_obj_t card = pci_device_of(HWLOC_OBJ_OSDEV_OPENFABRICS, device);
    if (!card) card = pci_device_of(HWLOC_OBJ_OSDEV_NETWORK, interface);
    if (!card) return {};
    const auto& pci = card->attr->pcidev;
    return {node_of(card), PciAddress{static_cast<uint16_t>(pci.domain), pci.bus, pci.dev, pci.func}};
}

unsigned distance_from_caller(const Locality& adapter) {
    constexpr unsigned kSameNode = 0, kUnknown = 1, kOtherNode = 2;
    hwloc_obj_t target = node_object(adapter.node);
    hwloc_obj_t cpu = target ? hwloc_get_pu_obj_by_os_index(machine(), sched_getcpu()) : nullptr;
    if (!cpu) return kUnknown;
    if (hwloc_bitmap_isset(target->cpuset, cpu->os_index)) return kSameNode;
    hwloc_obj_t origin = node_object(node_of(cpu));
    return kOtherNode + (origin ? latency_between(origin, target) : 0);
}

void run_near(const Locality& adapter) noexcept {
    hwloc_obj_t node = node_object(adapter.node);
    const CpuSet cpus(hwloc_bitmap_alloc());
    if (!node || !cpus || hwloc_get_cpubind(machine(), cpus.get(), HWLOC_CPUBIND_THREAD) != 0) return;
    hwloc_bitmap_and(cpus.get(), cpus.get(), node->cpuset);
    if (!hwloc_bitmap_iszero(cpus.get())) hwloc_set_cpubind(machine(), cpus.get(), HWLOC_CPUBIND_THREAD);
}

} // namespace ibx
