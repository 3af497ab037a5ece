#include "info/overview.h"

#include <sys/resource.h>

#include <algorithm>

#include "memory/memlock.h"
#include "memory/topology.h"
#include "support/failure.h"

namespace ibx::info {
namespace {

constexpr size_t kUsualLargestProbe = 1 << 20;
constexpr size_t kLargestProbe = 256 << 20;

size_t largest_probe(const Settings& settings) {
    const size_t limit = std::max(settings.eager_limit.value_or(0), settings.direct_limit.value_or(0));
    return limit >= kLargestProbe ? kUsualLargestProbe : std::max(limit + 1, kUsualLargestProbe);
}

// The last size that goes by `protocol`, which `low` does and `high` does not.
size_t last_size_of(const std::string& protocol, auto protocol_of, size_t low, size_t high) {
    while (high - low > 1) {
        const size_t middle = low + (high - low) / 2;
        (protocol_of(middle) == protocol ? low : high) = middle;
    }
    return low;
}

// Such a link chooses afresh for each message, so one probe says nothing of the next.
bool chooses_copy_by_measuring(const Route& route, const Machine& machine) {
    return route.link == "shm" && machine.sibling_read_error == 0 && !machine.settings.direct_limit &&
           machine.settings.rendezvous != RendezvousMode::copy;
}

void add_protocols(Table& table, const Route& route, const Machine& machine) {
    Loopback loopback(route);
    const auto protocol_of = [&](size_t size) -> std::string {
        const std::string seen = loopback.transfer(size);
        return seen != "eager" && chooses_copy_by_measuring(route, machine) ? "rendezvous, copied or direct"
                                                                            : seen;
    };
    const size_t largest = largest_probe(machine.settings);
    size_t first = 0, known = 0;
    std::string protocol = protocol_of(first);
    while (known < largest) {
        const size_t probe = std::min(std::max<size_t>(4 * known, 1024), largest);
        if (protocol_of(probe) == protocol) {
            known = probe;
            continue;
        }
        const size_t last = last_size_of(protocol, protocol_of, known, probe);
        table.rows.push_back({route.name(), Cell::bytes(first, ""), Cell::bytes(last, ""), protocol});
        first = known = last + 1;
        protocol = protocol_of(first);
    }
    table.rows.push_back({route.name(), Cell::bytes(first, ""), Cell::null(), protocol});
}

} // namespace

Table ports_table(const Machine& machine) {
    Table table{"ports",
                {"adapter", "port", "state", "transport", "gbit_per_s", "mtu", "numa_node", "pci",
                 "interface", "addresses"}};
    for (const Port& port : machine.ports) {
        const Locality locality = locate_adapter(port.device, port.interface);
        std::vector<std::string> addresses;
        for (const Address& address : port.addresses) addresses.push_back(address.host());
        table.rows.push_back({port.device, port.number, port.up ? "up" : "down", port.transport,
                              port.bits_per_second / 1'000'000'000, port.mtu,
                              locality.node ? Cell(*locality.node) : Cell::null("any"),
                              locality.pci ? Cell(locality.pci->text()) : Cell::null(),
                              Cell::unless_empty(port.interface), addresses});
    }
    return table;
}

Table limits_table(const CacheLimits& cache) {
    rlimit files{};
    getrlimit(RLIMIT_NOFILE, &files);
    return {"limits",
            {"name", "value"},
            {{"memlock", Cell::bytes(memlock_limit(), "unlimited")},
             {"open files", files.rlim_cur},
             {"registration cache size", Cell::bytes(cache.bytes, "")},
             {"registration cache entries", cache.count}}};
}

Table settings_table(bool with_meanings) {
    Table table{"settings", {"name", "value", "default"}};
    if (with_meanings) table.columns.emplace_back("meaning");
    for (const SettingSpec& spec : setting_specs()) {
        table.rows.push_back({spec.variable(), spec.value_in_force(), spec.default_value});
        if (with_meanings) table.rows.back().emplace_back(spec.help);
    }
    return table;
}

Protocols find_protocols(const Machine& machine) {
    Protocols found{{"protocols", {"link", "from", "to", "protocol"}}};
    if (!provider_is_loaded()) return {found.table, "libfabric does not find the provider"};
    for (const Route& route : machine.routes()) {
        try {
            add_protocols(found.table, route, machine);
        } catch (const Failure& failure) {
            found.failure = concat(route.name(), ": ", failure.what());
        }
    }
    return found;
}

} // namespace ibx::info
