#include "link/drivers.h"

#include "link/self/self_link.h"
#include "support/failure.h"
#include "support/log.h"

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

Listeners::Listeners(const Port& port, const Address& address, const Settings& settings, const FdSet& watcher,
                     std::span<const Device> devices)
    : watcher_(watcher) {
    // A number that is free on one link can be taken on another.
    for (int tries_left = address.port() == 0 ? 16 : 1; listeners_.empty();) {
        try {
            listeners_ = listen_on_all(drivers_for(port, settings), address, settings);
            if (address.port() == 0 && !address.is_any()) listen_on_other_rails(devices, settings);
        } catch (const Failure& failure) {
            listeners_.clear();
            if (failure.code() != FI_EADDRINUSE || --tries_left == 0) throw;
        }
    }
}

// A rail that cannot listen, as its adapter is gone, is only of no use for a first contact.
void Listeners::listen_on_other_rails(std::span<const Device> devices, const Settings& settings) {
    const Address first = address();
    for (const Device& device : devices) {
        for (const Address& rail : device.other_rails) {
            if (rail.family() != first.family() || rail.same_host(first)) continue;
            try {
                listeners_.push_back(
                    network_driver(settings)->listen(rail.with_port(first.port()), settings));
                has_other_rails_ = true;
            } catch (const Failure& failure) {
                if (failure.code() == FI_EADDRINUSE) throw;
                log::warning(failure.what());
            }
        }
    }
}

bool Listeners::is_deaf() const { return std::ranges::any_of(listeners_, &Listener::is_deaf); }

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
