#include "link/verbs/ports.h"

#include <algorithm>
#include <atomic>
#include <bit>

#include "link/verbs/adapter.h"
#include "link/verbs/cm.h"
#include "link/verbs/udcm/port_tables.h"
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

// Null if this process has no rdma_cm, and `cause` then says why. Where udev runs, librdmacm waits 5 s for a
// missing device file to appear, so that is not tried twice.
SharedChannel try_rdma_cm(std::optional<Failure>& cause) {
    static std::atomic<int> slow_failure;
    const TimePoint start = now();
    try {
        if (const int code = slow_failure)
            fail(code, "there is no /dev/infiniband/rdma_cm; run ibx_info --check");
        return open_rdma_cm_channel();
    } catch (const Failure& failure) {
        const int code = failure.code();
        if (code == ENOMEM || code == EMFILE || code == ENFILE || code == FI_EOPNOTSUPP) throw;
        if (now() - start > std::chrono::seconds(4)) slow_failure = code;
        cause = failure;
        return nullptr;
    }
}

// An adapter that the user may not open is left out, and so is an address that belongs to none. `obstacle`
// keeps the first such cause that is not a plain absence.
class PortFinder {
public:
    explicit PortFinder(const Settings& settings) {
        const AdapterList devices;
        for (ibv_device* device : devices.all()) add_device(device);
        if (ports.empty()) return;
        std::optional<Failure> lack;
        const SharedChannel channel = settings.rdma_cm ? try_rdma_cm(lack) : nullptr;
        if (channel) {
            for (const InterfaceAddress& candidate : addresses_best_first()) add_address(candidate, channel);
        }
        for (Port& port : ports) {
            const bool needs_gids = channel ? port.transport == "InfiniBand" : port.transport != "iWARP";
            if (needs_gids && port.addresses.empty())
                add_gids(port, devices.named(port.device), settings, lack);
        }
        if (lack && std::ranges::all_of(ports, [](const Port& port) { return port.addresses.empty(); }))
            fail(lack->code(), lack->what());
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
        CmId id = channel->create_id();
        const int error = id->bind(candidate.address) ? 0 : errno;
        const auto port = std::find_if(ports.begin(), ports.end(), [&](const Port& each) {
            return each.device == id->adapter_name() && each.number == id->port_number();
        });
        id.release()->destroy_now();
        if (error != 0 && error != ENODEV && error != EADDRNOTAVAIL)
            note(error, concat("binding to ", candidate.address.host(), ": ", std::strerror(error)));
        if (error != 0 || port == ports.end()) return;
        if (port->addresses.empty()) {
            port->interface = candidate.interface;
            port->prefix_length = candidate.prefix_length;
        }
        port->addresses.push_back(candidate.address);
    }

    // `lack` tells if a setting names an entry that the port does not have.
    void add_gids(Port& port, ibv_device* device, const Settings& settings,
                  std::optional<Failure>& lack) try {
        port.uses_rdma_cm = false;
        const udcm::PortTables tables(open_context(device).get(), port.number, udcm::TableChoice(settings));
        if (const std::string why = tables.lack(); !why.empty()) {
            if (port.up && (settings.pkey || settings.gid_index))
                lack.emplace(FI_EINVAL, concat(domain_name(port), " ", why));
            return;
        }
        for (const udcm::PortTables::Gid& gid : tables.gids()) port.addresses.push_back(gid.address);
        port.prefix_length = port.addresses.front().family() == AF_INET ? 32 : 64;
        for (const InterfaceAddress& known : visible_interface_addresses()) {
            if (!known.address.same_host(port.addresses.front())) continue;
            port.interface = known.interface;
            port.prefix_length = known.prefix_length;
        }
    } catch (const Failure& failure) {
        note(failure.code(), failure.what());
    }
};

// What the last search found, and in which process. A forked child inherits both.
std::atomic<size_t> ports_found;
std::atomic<size_t> ip_ports_found;
std::atomic<unsigned> finder_generation;

} // namespace

// A forked child that can no longer use one of its parent's adapters fails with a reason. Otherwise it would
// silently end up on another network, or on shared memory.
std::vector<Port> find_ports(const Settings& settings) {
    PortFinder finder(settings);
    const size_t found = std::count_if(finder.ports.begin(), finder.ports.end(),
                                       [](const Port& port) { return !port.addresses.empty(); });
    const size_t with_ip = std::ranges::count_if(finder.ports, has_ip_address);
    const bool has_lost_one = found < ports_found || (settings.rdma_cm && with_ip < ip_ports_found);
    if (finder_generation != process_generation() && has_lost_one) {
        fail(FI_ENODEV, "this process cannot use an RDMA adapter that its parent found before the fork (",
             finder.obstacle.empty() ? "it is gone, or has no address here" : finder.obstacle,
             "); run ibx_info --check as this user, or set FI_IBX_LINK=shm");
    }
    ports_found = found;
    ip_ports_found = with_ip;
    finder_generation = process_generation();
    return std::move(finder.ports);
}

} // namespace ibx::verbs
