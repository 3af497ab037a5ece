#pragma once

#include <functional>

#include "link/link.h"

// What a domain shares between its workers, and how a kind of link is found. A new kind of link implements
// Driver and the classes of link.h, and is named in drivers.cpp.
namespace ibx {

constexpr uint32_t kMellanoxVendor = 0x02c9;

class RegistrationCache;
namespace gpu {
class Direct;
}

// One adapter port as discovery sees it. Each is listed as a libfabric domain.
struct Port {
    std::string device; // "mlx5_0"
    unsigned number = 1;
    std::string transport;          // "InfiniBand", "RoCE" or "iWARP"
    std::string interface;          // its network device, if it has an address
    std::vector<Address> addresses; // with port 0
    unsigned prefix_length = 0;     // of the first address's subnet
    bool up = false;
    size_t mtu = 0;
    uint64_t bits_per_second = 0;
    uint32_t vendor_id = 0;
    uint32_t device_id = 0;
    std::string firmware;
    bool uses_rdma_cm = true; // or else its connections are made by datagrams, and its names have a locator

    bool has_adapter() const { return device != "shm"; } // the one port of a host with none is called that
};

inline bool is_usable(const Port& port) { return port.up && !port.addresses.empty(); }

inline bool has_ip_address(const Port& port) {
    return !port.addresses.empty() && port.addresses.front().family() != AF_IB;
}

// "mlx5_0", "mlx5_0:2" for a second port, or "shm".
inline std::string domain_name(const Port& port) {
    return port.number == 1 ? port.device : concat(port.device, ":", port.number);
}

// What a device declares, so that the layers above need never ask which kind it is.
struct DeviceTraits {
    LinkKind kind; // matches a Request to its link, and labels statistics
    // Its peers are on this host. The kernel admits only the same user, so no token is needed, and it ends a
    // connection when the peer dies, so an open request proves that the peer lives.
    bool is_local = false;
};

// What all links to one port share: on verbs, a protection domain, its registration cache and its events. Any
// thread may use it, as each of those has a lock of its own.
struct Device {
    DeviceTraits traits;
    // Opens a link for one worker, or throws Failure. It owns what the links share, and each link keeps that
    // alive.
    std::function<std::unique_ptr<Link>()> open_link;
    // Null if transfers need no registration. The keys that it gives mean nothing to another device.
    RegistrationCache* cache = nullptr;
    // The addresses of the other ports that its links use. A caller tries those if the device's own is
    // silent.
    std::vector<Address> other_rails;
    // Null if its transfers cannot reach GPU memory.
    std::shared_ptr<gpu::Direct> gpu_direct;
};

// Finds the ports of one kind of link, and opens its devices and listeners. All of it throws Failure.
class Driver {
public:
    // Every port, also one that is down or has no address. The shm driver has exactly one.
    virtual std::vector<Port> ports(const Settings& settings) const = 0;

    // `port` is the domain's, which for the shm link may be an adapter's.
    virtual Device open(const Port& port, const Settings& settings) const = 0;

    // The address may be the wildcard, and port 0 picks a free one. FI_EADDRINUSE if it is taken.
    virtual std::unique_ptr<Listener> listen(const Address& address, const Settings& settings) const = 0;
    // The same, for a driver to which the address alone does not tell how to listen.
    virtual std::unique_ptr<Listener> listen_through(const Port& /*port*/, const Address& address,
                                                     const Settings& settings) const {
        return listen(address, settings);
    }

protected:
    ~Driver() = default;
};

const Driver& shm_driver();
const Driver& verbs_driver();
const Driver& proxy_driver();

} // namespace ibx
