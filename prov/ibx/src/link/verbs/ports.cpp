#include "link/verbs/ports.h"

#include <algorithm>
#include <atomic>
#include <bit>

#include "link/verbs/adapter.h"
#include "link/verbs/cm.h"
#include "support/failure.h"
#include "support/net/interfaces.h"
#include "support/threads/fork.h"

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

// The width and the speed are each coded as one set bit.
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

// An adapter that the user may not open is left out, and so is an address that belongs to none. `obstacle`
// keeps the first such cause that is not a plain absence.
class PortFinder {
public:
    PortFinder() {
        const AdapterList devices;
        for (ibv_device* device : devices.all()) add_device(device);
        if (ports.empty()) return;
        const SharedChannel channel = std::make_shared<EventChannel>();
        for (const InterfaceAddress& candidate : addresses_best_first()) add_address(candidate, channel);
    }

    std::vector<Port> ports;
    std::string obstacle;

private:
    // Ranks that left a port out for want of memory or descriptors would disagree with the others.
    void note(int code, const std::string& cause) {
        if (code == ENOMEM || code == EMFILE) fail(code, cause);
        if (obstacle.empty()) obstacle = cause;
    }

    void add_device(ibv_device* device) {
        if (device->transport_type != IBV_TRANSPORT_IB && device->transport_type != IBV_TRANSPORT_IWARP)
            return;
        Context context;
        try {
            context = open_context(device);
        } catch (const Failure& failure) {
            return note(failure.code(), failure.what());
        }
        if (process_generation() > 0) repair_cm_context(*context);
        add_ports_of(context.get(), ports);
    }

    // rdma_cm tells which port serves an address when an id is bound to it.
    void add_address(const InterfaceAddress& candidate, const SharedChannel& channel) {
        CmId id(channel);
        const int error = id.bind(candidate.address) ? 0 : errno;
        const auto port = std::find_if(ports.begin(), ports.end(), [&](const Port& each) {
            return each.device == adapter_name_of(id) && each.number == id->port_num;
        });
        id.destroy_now();
        if (error != 0 && error != ENODEV && error != EADDRNOTAVAIL)
            note(error, concat("binding to ", candidate.address.host(), ": ", std::strerror(error)));
        if (error != 0 || port == ports.end()) return;
        if (port->addresses.empty()) {
            port->interface = candidate.interface;
            port->prefix_length = candidate.prefix_length;
        }
        port->addresses.push_back(candidate.address);
    }
};

// What the last search found, and in which process. A forked child inherits both.
std::atomic<size_t> ports_found;
std::atomic<unsigned> finder_generation;

} // namespace

// A forked child that can no longer use one of its parent's adapters fails with a reason. Otherwise it would
// silently end up on another network, or on shared memory.
std::vector<Port> find_ports() {
    PortFinder finder;
    const size_t found = std::count_if(finder.ports.begin(), finder.ports.end(),
                                       [](const Port& port) { return !port.addresses.empty(); });
    if (finder_generation != process_generation() && found < ports_found) {
        fail(FI_ENODEV, "this process cannot use an RDMA adapter that its parent found before the fork (",
             finder.obstacle.empty() ? "it is gone, or has no address here" : finder.obstacle,
             "); run ibx_info --check as this user, or set FI_IBX_LINK=shm");
    }
    ports_found = found;
    finder_generation = process_generation();
    return std::move(finder.ports);
}

} // namespace ibx::verbs
