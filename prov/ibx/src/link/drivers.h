#pragma once

#include "link/device.h"

// Which links serve a port, and listening on all of them at once.
namespace ibx {

inline bool is_usable(const Port& port) { return port.up && !port.addresses.empty(); }

// The adapter ports that FI_IBX_LINK lets this process use, whatever their state.
std::vector<Port> adapter_ports(const Settings& settings);

// The devices that a domain on these ports needs, in the order in which they are tried for a new peer.
std::vector<Device> open_devices(std::span<const Port> ports, const Settings& settings);

// One address and port, listened to on every link.
class Listeners {
public:
    // `watcher` has their descriptors for as long as they live.
    Listeners(const Port& port, const Address& address, const Settings& settings, const FdSet& watcher);
    Listeners(const Listeners&) = delete;
    ~Listeners();

    Address address() const { return listeners_.front()->address(); }
    // `watcher` then gives `note` whenever next() may have something.
    void start_watching(void* note = nullptr);
    std::unique_ptr<Request> next() noexcept;

private:
    std::vector<std::unique_ptr<Listener>> listeners_;
    const FdSet& watcher_;
};

} // namespace ibx
