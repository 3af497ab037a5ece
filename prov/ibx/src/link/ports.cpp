#include "link/ports.h"

#include "support/failure.h"

namespace ibx {

std::string fabric_name(const Port& port) {
    if (!port.has_adapter() || port.addresses.empty()) return port.device;
    return subnet_of(port).text();
}

std::vector<Port> offered_ports(const std::optional<std::string>& domain, const Settings& settings) {
    // A process that asks for shared memory by name gets it, whatever is wrong with the adapters.
    if (domain == "shm" && settings.link == LinkChoice::automatic) return {};
    std::vector<Port> ports = allowed_ports(settings);
    if (settings.link == LinkChoice::verbs && std::ranges::none_of(ports, is_usable))
        fail(FI_ENODEV, "FI_IBX_LINK=verbs, but no RDMA port is up with an address; run ibx_info --check");
    return ports;
}

std::optional<Port> fallback_port(bool ibx_is_named, const Settings& settings) {
    if (settings.link != LinkChoice::shm && !(settings.link == LinkChoice::automatic && ibx_is_named))
        return std::nullopt;
    return shm_driver().ports(settings).front();
}

// The verbs driver applies FI_IBX_DEVICES itself. The proxy daemon knows only its own settings, so its ports
// are filtered here.
std::vector<Port> allowed_ports(const Settings& settings) {
    const std::vector<Port> ports = adapter_ports(settings);
    return settings.link == LinkChoice::proxy ? select_ports(ports, settings.devices) : ports;
}

Port find_port(const char* domain, const Settings& settings) {
    if (!domain) fail(FI_EINVAL, "the fi_info names no domain; use one from fi_getinfo");
    if (std::string_view(domain) == "shm") return shm_driver().ports(settings).front();
    for (Port& port : allowed_ports(settings)) {
        if (domain_name(port) == domain) return std::move(port);
    }
    fail(FI_ENODEV, "there is no domain ", quote(domain),
         settings.devices.empty() ? "" : " that FI_IBX_DEVICES allows", "; ibx_info lists the adapters");
}

Locality locate(const Port& port) {
    return port.has_adapter() ? locate_adapter(port.device, port.interface) : Locality{};
}

std::optional<Address> default_address(const Port& port, sa_family_t family) {
    std::optional<Address> best;
    for (const Address& address : port.addresses) {
        if (family != AF_UNSPEC && address.family() != family) continue;
        if (!best || address.reach_rank() < best->reach_rank()) best = address;
    }
    return best;
}

Address public_name(const Port& port, const Address& bound) {
    if (!bound.is_any()) return bound;
    return default_address(port, bound.family())
        .value_or(bound)
        .with_port(bound.port())
        .with_locator(bound.locator())
        .with_token(bound.token());
}

} // namespace ibx
