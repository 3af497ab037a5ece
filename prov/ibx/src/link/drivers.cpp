#include "link/drivers.h"

#include "link/self/self_link.h"
#include "support/failure.h"

namespace ibx {
namespace {

const Driver* network_driver(const Settings& settings) {
    return settings.link == LinkChoice::proxy ? &proxy_driver() : &verbs_driver();
}

std::vector<const Driver*> drivers_for(const Port& port, const Settings& settings) {
    if (!port.has_adapter() || settings.link == LinkChoice::shm) return {&shm_driver()};
    if (settings.link == LinkChoice::automatic) return {&shm_driver(), network_driver(settings)};
    return {network_driver(settings)};
}

// The adapter's link goes first, and picks the port number if there is none.
std::vector<std::unique_ptr<Listener>> listen_on_all(std::vector<const Driver*> drivers, Address address,
                                                     const Settings& settings) {
    std::vector<std::unique_ptr<Listener>> listeners;
    for (; !drivers.empty(); drivers.pop_back()) {
        listeners.push_back(drivers.back()->listen(address, settings));
        address = listeners.back()->address();
    }
    return listeners;
}

} // namespace

std::vector<Port> adapter_ports(const Settings& settings) {
    if (settings.link == LinkChoice::shm) return {};
    return network_driver(settings)->ports(settings);
}

std::vector<Device> open_devices(std::span<const Port> ports, const Settings& settings) {
    std::vector<Device> devices;
    devices.push_back(open_self_device());
    for (const Port& port : ports) {
        for (const Driver* driver : drivers_for(port, settings)) {
            // Shared memory is the same for every port.
            if (driver != &shm_driver() || &port == ports.data())
                devices.push_back(driver->open(port, settings));
        }
    }
    return devices;
}

Listeners::Listeners(const Port& port, const Address& address, const Settings& settings, const FdSet& watcher)
    : watcher_(watcher) {
    // A number that is free on one link can be taken on another.
    for (int tries_left = address.port() == 0 ? 16 : 1; listeners_.empty();) {
        try {
            listeners_ = listen_on_all(drivers_for(port, settings), address, settings);
        } catch (const Failure& failure) {
            if (failure.code() != FI_EADDRINUSE || --tries_left == 0) throw;
        }
    }
}

Listeners::~Listeners() {
    for (const auto& listener : listeners_) listener->unwatch(watcher_);
}

void Listeners::start_watching(void* note) {
    for (const auto& listener : listeners_) {
        listener->unwatch(watcher_); // left by a try that failed half-way
        listener->watch(watcher_, note);
    }
}

std::unique_ptr<Request> Listeners::next() noexcept {
    for (const auto& listener : listeners_) {
        if (auto request = listener->next()) return request;
    }
    return nullptr;
}

} // namespace ibx
