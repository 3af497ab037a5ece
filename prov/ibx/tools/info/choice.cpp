#include "info/choice.h"

#include <algorithm>

#include "link/port_choice.h"

namespace ibx::info {
namespace {

std::vector<Port> usable_best_first(const Machine& machine) {
    std::vector<Port> ports;
    std::copy_if(machine.selected.begin(), machine.selected.end(), std::back_inserter(ports), is_usable);
    std::stable_sort(ports.begin(), ports.end(), [](const Port& left, const Port& right) {
        return NetworkRank(left) < NetworkRank(right);
    });
    return ports;
}

std::string why_it_beats(const Port& winner, const Port& loser) {
    const NetworkRank better(winner), worse(loser);
    const std::string other = name_of(loser);
    if (better.without_rdma_cm != worse.without_rdma_cm) return concat(other, " has no IP address");
    if (better.link_local != worse.link_local) return concat(other, " has only a link-local address");
    if (better.transport != worse.transport)
        return concat(winner.transport, " ranks above the ", loser.transport, " of ", other);
    if (better.slowness != worse.slowness) return concat(name_of(winner), " is faster than ", other);
    if (better.ipv6 != worse.ipv6) return concat(other, " has no IPv4 address");
    if (!better.link.empty()) return concat(name_of(winner), " has a lower name than ", other);
    return concat(name_of(winner), " is as fast as ", other, ", and has the lower subnet");
}

// Null if there is one network only.
const Port* runner_up(const std::vector<Port>& usable) {
    const auto found = std::find_if(usable.begin(), usable.end(), [&](const Port& port) {
        return NetworkRank(port) != NetworkRank(usable.front());
    });
    return found == usable.end() ? nullptr : &*found;
}

std::string why_chosen(const Machine& machine, const std::vector<Port>& usable) {
    if (const Port* other = runner_up(usable)) return why_it_beats(usable.front(), *other);
    return machine.settings.devices.empty() ? "it is the only usable network"
                                            : "it is the only usable network that FI_IBX_DEVICES allows";
}

} // namespace

Table choice_table(const Machine& machine) {
    Table table{"choice", {"adapter", "port", "network", "chosen", "reason"}};
    const std::vector<Port> usable = usable_best_first(machine);
    for (const Port& found : machine.offered) {
        const auto selected = std::find_if(machine.selected.begin(), machine.selected.end(),
                                           [&](const Port& each) { return name_of(each) == name_of(found); });
        const bool allowed = selected != machine.selected.end();
        const Port& port = allowed ? *selected : found;
        const bool chosen = allowed && is_usable(port) && NetworkRank(port) == NetworkRank(usable.front());
        const auto reason = [&]() -> std::string {
            if (!allowed) return "FI_IBX_DEVICES leaves it out";
            if (!is_usable(port)) return port.up ? "it has no address" : "it is down";
            return chosen ? why_chosen(machine, usable) : why_it_beats(usable.front(), port);
        };
        table.rows.push_back({port.device, port.number,
                              port.addresses.empty() ? Cell::null() : Cell(subnet_of(port).text()),
                              chosen ? Cell("yes", "true") : Cell("no", "false"), reason()});
    }
    return table;
}

std::optional<Finding> check_choice(const Machine& machine) {
    if (!machine.selection_failure.empty()) {
        return Finding{Verdict::fault, "network", machine.selection_failure,
                       "correct FI_IBX_DEVICES, or unset it"};
    }
    const std::vector<Port> usable = usable_best_first(machine);
    if (usable.empty()) return std::nullopt;
    const NetworkRank best(usable.front());
    const std::string choice =
        concat("jobs use the ", usable.front().transport, " network ", subnet_of(usable.front()).text());
    for (const Port& port : machine.selected) {
        const NetworkRank rank(port);
        if ((is_usable(port) && rank.without_rdma_cm == best.without_rdma_cm) ||
            std::pair(rank.transport, rank.slowness) >= std::pair(best.transport, best.slowness))
            continue;
        return Finding{Verdict::warning, "network",
                       concat(choice, ", but a host where ", name_of(port),
                              is_usable(port) ? " has an IP address" : " is usable", " chooses that"),
                       "mend that port, or name one network for all hosts in FI_IBX_DEVICES"};
    }
    const std::string detail = concat(choice, ": ", why_chosen(machine, usable));
    if (!runner_up(usable)) return Finding{Verdict::ok, "network", detail};
    return Finding{
        Verdict::note, "network", detail,
        "if that network does not join all hosts, or their ports differ, name one in FI_IBX_DEVICES"};
}

} // namespace ibx::info
