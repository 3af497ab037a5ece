#include "link/verbs/ports.h"

#include <algorithm>
#include <bit>

#include "link/verbs/adapter.h"
#include "support/interfaces.h"

namespace ibx::verbs {
namespace {

std::vector<InterfaceAddress> addresses_best_first() {
    std::vector<InterfaceAddress> found = interface_addresses();
    std::erase_if(found, [](const InterfaceAddress& each) { return each.address.is_loopback(); });
    std::stable_sort(found.begin(), found.end(), [](const auto& left, const auto& right) {
        return left.address.reach_rank() < right.address.reach_rank();
    });
    return found;
}

// Both fields are one-bit codes.
uint64_t bits_per_second(const ibv_port_attr& port) {
    constexpr unsigned kLanes[] = {1, 4, 8, 12, 2, 0, 0, 0, 0};
    constexpr uint64_t kLaneMegabits[] = {2500, 5000, 10000, 10000, 14000, 25000, 50000, 100000, 0};
    return kLanes[std::countr_zero(port.active_width)] * kLaneMegabits[std::countr_zero(port.active_speed)] *
           1'000'000;
}

const char* transport_of(const ibv_context& context, const ibv_port_attr& port) {
    if (context.device->transport_type == IBV_TRANSPORT_IWARP) return "iWARP";
    return port.link_layer == IBV_LINK_LAYER_ETHERNET ? "RoCE" : "InfiniBand";
}

void add_ports_of(ibv_context* context, std::vector<Port>& ports) {
    const ibv_transport_type transport = context->device->transport_type;
    if (transport != IBV_TRANSPORT_IB && transport != IBV_TRANSPORT_IWARP) return;
    const ibv_device_attr device = query_device(context);
    for (unsigned number = 1; number <= device.phys_port_cnt; ++number) {
        const ibv_port_attr port = query_port(context, number);
        ports.push_back(
            {.device = ibv_get_device_name(context->device),
             .number = number,
             .transport = transport_of(*context, port),
             .up = port.state == IBV_PORT_ACTIVE,
             .mtu = size_t{128} << port.active_mtu,
             .bits_per_second = bits_per_second(port),
             .vendor_id = device.vendor_id,
             .device_id = device.vendor_part_id,
             .firmware = std::string(device.fw_ver, strnlen(device.fw_ver, sizeof device.fw_ver))});
    }
}

// rdma_cm tells which port serves an address when an id is bound to it.
Port* port_serving(const Address& address, const EventChannel& channel, std::vector<Port>& ports) {
    const CmId id = channel.create_id();
    if (rdma_bind_addr(id.get(), const_cast<sockaddr*>(address.get())) != 0 || !id->verbs) return nullptr;
    for (Port& port : ports) {
        if (port.device == ibv_get_device_name(id->verbs->device) && port.number == id->port_num)
            return &port;
    }
    return nullptr;
}

} // namespace

std::vector<Port> find_ports() {
    const Devices devices;
    std::vector<Port> ports;
    for (ibv_context* context : devices.all()) add_ports_of(context, ports);
    if (ports.empty()) return ports;

    const EventChannel channel;
    for (const InterfaceAddress& candidate : addresses_best_first()) {
        Port* port = port_serving(candidate.address, channel, ports);
        if (!port) continue;
        if (port->addresses.empty()) {
            port->interface = candidate.interface;
            port->prefix_length = candidate.prefix_length;
        }
        port->addresses.push_back(candidate.address);
    }
    return ports;
}

} // namespace ibx::verbs
