#include "link/drivers.h"

#include "link/port_choice.h"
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
std::vector<std::unique_ptr<Listener>> listen_on_all(const Port& port, Address address,
                                                     const Settings& settings) {
    std::vector<std::unique_ptr<Listener>> listeners;
    for (std::vector<const Driver*> drivers = drivers_for(port, settings); !drivers.empty();
         drivers.pop_back()) {
        listeners.push_back(drivers.back()->listen_through(port, address, settings));
        address = listeners.back()->address();
    }
    return listeners;
}

} // namespace

std::vector<Port> adapter_ports(const Settings& settings) {
    if (settings.link == LinkChoice::shm) return {};
    return network_driver(settings)->ports(settings);
}

bool makes_own_connections(const Settings& settings) { return settings.link != LinkChoice::proxy; }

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
    std::vector<Address> hosts{address};
    for (const Device& device : devices) {
        for (const Address& rail : device.other_rails) {
            const bool is_further = rail.family() == address.family() && !rail.same_host(address);
            if (is_further && address.port() == 0 && has_address(port, address)) hosts.push_back(rail);
        }
    }
    has_other_rails_ = hosts.size() > 1;
    // A number that is free on one link can be taken on another.
    for (int tries_left = address.port() == 0 ? 16 : 1; listeners_.empty();) {
        try {
            for (const Address& host : hosts) listen_at(port, host, settings, &host == &hosts.back());
        } catch (const Failure& failure) {
            listeners_.clear();
            if (failure.code() != FI_EADDRINUSE || --tries_left == 0) throw;
        }
    }
}

// A rail whose adapter is gone is passed over. If it is the first, the endpoint is named after the next.
void Listeners::listen_at(const Port& port, const Address& host, const Settings& settings, bool is_last) try {
    if (listeners_.empty()) {
        listeners_ = listen_on_all(port, host, settings);
    } else {
        listeners_.push_back(network_driver(settings)->listen(host.with_port(address().port()), settings));
    }
} catch (const Failure& failure) {
    const bool is_gone = failure.code() == FI_ENODEV || failure.code() == FI_EADDRNOTAVAIL;
    if (!is_gone || (is_last && listeners_.empty())) throw;
    log::warning(failure.what());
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

void Listeners::leave_shared_memory() {
    std::erase_if(listeners_, [](const auto& listener) { return listener->is_local(); });
}

std::unique_ptr<Request> Listeners::next() noexcept {
    for (const auto& listener : listeners_) {
        if (auto request = listener->next()) return request;
    }
    return nullptr;
}

} // namespace ibx
