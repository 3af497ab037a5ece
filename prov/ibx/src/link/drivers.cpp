#include "link/drivers.h"

#include "support/failure.h"

namespace ibx {
namespace {

LinkDriver network_driver(const Settings& settings) {
    if (settings.link == LinkChoice::proxy) return {LinkKind::proxy, &proxy_driver()};
    return {LinkKind::verbs, &verbs_driver()};
}

// The adapter's link goes first, and picks the port number if there is none.
std::vector<std::unique_ptr<Listener>> listen_on_all(std::vector<LinkDriver> drivers, Address address,
                                                     const Settings& settings) {
    std::vector<std::unique_ptr<Listener>> listeners;
    for (; !drivers.empty(); drivers.pop_back()) {
        listeners.push_back(drivers.back().driver->listen(address, settings));
        address = listeners.back()->address();
    }
    return listeners;
}

} // namespace

bool is_shm_port(const Port& port) { return port.device == "shm"; }

std::vector<Port> adapter_ports(const Settings& settings) {
    if (settings.link == LinkChoice::shm) return {};
    return network_driver(settings).driver->ports(settings);
}

std::vector<LinkDriver> drivers_for(const Port& port, const Settings& settings) {
    const LinkDriver shm{LinkKind::shm, &shm_driver()};
    if (is_shm_port(port) || settings.link == LinkChoice::shm) return {shm};
    if (settings.link == LinkChoice::automatic) return {shm, network_driver(settings)};
    return {network_driver(settings)};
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
