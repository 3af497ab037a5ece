#include "link/port_choice.h"

#include <algorithm>

#include "support/failure.h"
#include "support/net/interfaces.h"

namespace ibx {
namespace {

// A port knows the interface and the subnet of its first address only. Those of the others are looked up,
// which finds nothing for a proxy's client in another network namespace.
InterfaceAddress home_among(const std::vector<InterfaceAddress>& interfaces, const Port& port,
                            const Address& address) {
    for (const InterfaceAddress& known : interfaces) {
        if (known.address.same_host(address)) return known;
    }
    const bool like_first = !port.addresses.empty() && address.family() == port.addresses.front().family();
    return {address, port.interface, like_first ? port.prefix_length : 64};
}

// Applies FI_IBX_DEVICES to a list of ports.
class Selection {
public:
    Selection(const std::vector<Port>& ports, const DeviceList& list) : ports_(ports), list_(list) {}

    void require_matches() const {
        for (const DevicePattern& pattern : list_) {
            if (matches_anything(pattern)) continue;
            fail(FI_EINVAL, "FI_IBX_DEVICES names ", quote(pattern.text), ", which matches no RDMA port; ",
                 inventory());
        }
    }

    std::optional<Port> narrowed(const Port& port) const {
        const auto allowed = [&](const Address& address) { return allows(port, address); };
        if (port.addresses.empty()) return allowed(Address()) ? std::optional(port) : std::nullopt;
        const auto first = std::find_if(port.addresses.begin(), port.addresses.end(), allowed);
        if (first == port.addresses.end()) return std::nullopt;
        // Excluding a port's IPv4 subnet must not leave the port in use under its IPv6 address.
        const Address& usual = port.addresses.front();
        if (first->reach_rank() > usual.reach_rank() && is_named(port, usual, true)) return std::nullopt;

        Port kept = port;
        std::erase_if(kept.addresses, std::not_fn(allowed));
        const InterfaceAddress home = home_of(port, *first);
        kept.interface = home.interface;
        kept.prefix_length = home.prefix_length;
        return kept;
    }

    std::string inventory() const {
        std::string text;
        for (const Port& port : ports_) {
            text += concat(text.empty() ? "" : ", ", port.device, ":", port.number, " (",
                           port.up ? "up" : "down");
            std::string interface;
            for (const Address& address : port.addresses) {
                const InterfaceAddress home = home_of(port, address);
                if (std::exchange(interface, home.interface) != home.interface)
                    text += concat(" ", interface);
                text += concat(" ", address.host(), "/", home.prefix_length);
            }
            text += ")";
        }
        return ports_.empty() ? "there is none here" : "there are: " + text;
    }

private:
    InterfaceAddress home_of(const Port& port, const Address& address) const {
        return home_among(interfaces_, port, address);
    }

    bool names(const DevicePattern& pattern, const Port& port, const Address& address) const {
        return pattern.names_port(port.device, port.number) ||
               pattern.names_address(address, home_of(port, address).interface);
    }

    bool is_named(const Port& port, const Address& address, bool by_exclusion) const {
        return std::any_of(list_.begin(), list_.end(), [&](const DevicePattern& pattern) {
            return pattern.excludes == by_exclusion && names(pattern, port, address);
        });
    }

    bool allows(const Port& port, const Address& address) const {
        return (list_.front().excludes || is_named(port, address, false)) && !is_named(port, address, true);
    }

    // Lists of exclusions often name interfaces that have no adapter, such as lo.
    bool matches_anything(const DevicePattern& pattern) const {
        for (const Port& port : ports_) {
            const auto named = [&](const Address& address) { return names(pattern, port, address); };
            if (named(Address()) || std::any_of(port.addresses.begin(), port.addresses.end(), named))
                return true;
        }
        return pattern.excludes &&
               std::any_of(interfaces_.begin(), interfaces_.end(), [&](const InterfaceAddress& known) {
                   return pattern.names_address(known.address, known.interface);
               });
    }

    const std::vector<Port>& ports_;
    const DeviceList& list_;
    const std::vector<InterfaceAddress> interfaces_ = visible_interface_addresses();
};

} // namespace

std::vector<Port> select_ports(const std::vector<Port>& ports, const DeviceList& list) {
    if (list.empty()) return ports;
    const Selection selection(ports, list);
    selection.require_matches();
    std::vector<Port> selected;
    for (const Port& port : ports) {
        if (std::optional<Port> kept = selection.narrowed(port)) selected.push_back(std::move(*kept));
    }
    if (!ports.empty() && std::none_of(selected.begin(), selected.end(), is_usable)) {
        fail(FI_ENODEV, "FI_IBX_DEVICES leaves no RDMA port that is up with an address; ",
             selection.inventory());
    }
    return selected;
}

// An interface that has only a link-local address is no network of its own.
std::vector<Port> split_by_interface(const Port& port) {
    if (port.addresses.size() < 2) return {port};
    const std::vector<InterfaceAddress> interfaces = visible_interface_addresses();
    std::vector<Port> parts{port};
    parts.front().addresses.resize(1);
    for (const Address& address : std::span(port.addresses).subspan(1)) {
        const InterfaceAddress home = home_among(interfaces, port, address);
        auto part = std::ranges::find(parts, home.interface, &Port::interface);
        if (address.is_link_local() && part == parts.end()) part = parts.begin();
        if (part == parts.end()) {
            part = parts.insert(part, port);
            part->interface = home.interface;
            part->prefix_length = home.prefix_length;
            part->addresses.clear();
        }
        part->addresses.push_back(address);
    }
    return parts;
}

NetworkRank::NetworkRank(const Port& port)
    : without_rdma_cm(!port.uses_rdma_cm),
      transport(port.transport == "InfiniBand" ? 0
                : port.transport == "RoCE"     ? 1
                                               : 2),
      slowness(-int64_t(port.bits_per_second)) {
    if (port.addresses.empty()) return;
    const Address base = subnet_of(port).base();
    link_local = base.is_link_local();
    ipv6 = base.family() == AF_INET6;
    subnet = base.ip();
    const bool has_default_prefix = base.family() == AF_IB && subnet == Address::Ip{0xfe, 0x80};
    if (link_local || has_default_prefix) link = concat(port.device, ":", port.number);
}

} // namespace ibx
