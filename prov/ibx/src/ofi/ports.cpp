#include "ofi/ports.h"

#include "support/failure.h"

namespace ibx::ofi {

std::string domain_name(const Port& port) {
    return port.number == 1 ? port.device : concat(port.device, ":", port.number);
}

std::string fabric_name(const Port& port) {
    if (is_shm_port(port) || port.addresses.empty()) return port.device;
    return subnet_of(port).text();
}

Port shm_port(const Settings& settings) { return shm_driver().ports(settings).front(); }

// The verbs driver applies FI_IBX_DEVICES itself. The proxy daemon knows only its own settings, so its ports
// are filtered here.
std::vector<Port> allowed_ports(const Settings& settings) {
    const std::vector<Port> ports = adapter_ports(settings);
    return settings.link == LinkChoice::proxy ? select_ports(ports, settings.devices) : ports;
}

Port find_port(const char* domain, const Settings& settings) {
    if (!domain) fail(FI_EINVAL, "the fi_info names no domain; use one from fi_getinfo");
    if (is_shm_port({.device = domain})) return shm_port(settings);
    for (Port& port : allowed_ports(settings)) {
        if (domain_name(port) == domain) return std::move(port);
    }
    fail(FI_ENODEV, "there is no domain ", quote(domain),
         settings.devices.empty() ? "" : " that FI_IBX_DEVICES allows", "; ibx_info lists the adapters");
}

Locality locate(const Port& port) {
    return is_shm_port(port) ? Locality{} : locate_adapter(port.device, port.interface);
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
        .with_token(bound.token());
}

} // namespace ibx::ofi
