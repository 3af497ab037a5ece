#include "info/gpus.h"

#include <algorithm>

#include "info/gpu_paths.h"
#include "info/pci_tree.h"
#include "memory/gpu/gpu.h"
#include "memory/topology.h"
#include "support/text.h"

namespace ibx::info {
namespace {

Cell describe(Span span) {
    constexpr const char* kWords[] = {"PCI switch", "host bridge", "NUMA node", "machine"};
    return span == Span::unknown ? Cell::null("unknown") : Cell(kWords[static_cast<int>(span)]);
}

// The driver writes capitals, and the table of ports does not.
std::string pci_address_of(const gpu::Properties& gpu) {
    std::string address = gpu.pci_address;
    for (char& letter : address) letter = char(std::tolower(letter));
    return address;
}

// All that are equally near.
std::pair<std::vector<std::string>, Span> nearest_ports(const gpu::Properties& gpu,
                                                        const std::vector<Port>& ports, const PciTree& tree) {
    std::vector<std::string> names;
    PciDistance least;
    for (const Port& port : ports) {
        const std::optional<PciAddress> card = locate_adapter(port.device, port.interface).pci;
        const PciDistance distance = card ? tree.distance(gpu.pci_address, card->text()) : PciDistance();
        if (distance < least) names.clear();
        least = std::min(least, distance);
        if (distance == least) names.push_back(name_of(port));
    }
    return {names, least.span};
}

void add_gpus(Table& table, const std::vector<Port>& ports) {
    const PciTree tree;
    for (const gpu::Properties& gpu : gpu::gpus()) {
        const std::optional<unsigned> node = tree.node_of(gpu.pci_address);
        const auto [nearest, span] = nearest_ports(gpu, ports, tree);
        table.rows.push_back({table.rows.size(), gpu.name, pci_address_of(gpu),
                              node ? Cell(*node) : Cell::null("any"), nearest,
                              nearest.empty() ? Cell::null() : describe(span)});
    }
}

// Destinations with the same path share a row, since eight GPUs and eight adapters make 128 pairs.
void add_paths(Table& table, int gpu, const std::vector<Port>& ports, const Machine& machine) {
    std::vector<std::pair<GpuPath, std::vector<std::string>>> groups;
    const auto add = [&](const GpuPath& path, const std::string& destination) {
        auto group = std::ranges::find(groups, path, &decltype(groups)::value_type::first);
        if (group == groups.end()) group = groups.insert(group, {path, {}});
        group->second.push_back(destination);
    };
    if (machine.wants_shared_memory()) {
        int receiver = 0;
        for (const GpuPath& path : paths_to_gpus(gpu, machine)) add(path, concat("gpu", receiver++));
    }
    for (const Port& port : ports) add(path_to_port(gpu, port, machine), name_of(port));
    for (const auto& [path, destinations] : groups)
        table.rows.push_back(
            {gpu, destinations, path.name, Cell::unless_empty(path.cause), Cell::unless_empty(path.remedy)});
}

} // namespace

std::vector<Table> gpu_tables(const Machine& machine) {
    Table gpus{"gpus", {"gpu", "name", "pci", "numa_node", "nearest_ports", "sharing"}};
    Table paths{"gpu_paths", {"gpu", "to", "path", "cause", "remedy"}};
    if (gpu::gpus().empty()) {
        gpus.why_empty = gpu::why_none();
        return {gpus};
    }
    std::vector<Port> ports;
    std::ranges::copy_if(machine.selected, std::back_inserter(ports), is_usable);
    add_gpus(gpus, ports);
    for (size_t gpu = 0; gpu < gpu::gpus().size(); ++gpu) add_paths(paths, int(gpu), ports, machine);
    return {gpus, paths};
}

} // namespace ibx::info
