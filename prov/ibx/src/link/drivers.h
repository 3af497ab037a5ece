#pragma once

#include "link/device.h"

// Which links serve a port, and listening on all of them at once.
namespace ibx {

// The adapter ports that FI_IBX_LINK lets this process use, whatever their state.
std::vector<Port> adapter_ports(const Settings& settings);

// False where a daemon makes the connections, with settings of its own.
bool makes_own_connections(const Settings& settings);

// The devices that a domain on these ports needs, in the order in which they are tried for a new peer.
std::vector<Device> open_devices(std::span<const Port> ports, const Settings& settings);

// One address and port, listened to on every link.
class Listeners {
public:
    // `watcher` has their descriptors for as long as they live. If the address leaves the port number open,
    // they also listen at that number on the other rails of `devices`.
    Listeners(const Port& port, const Address& address, const Settings& settings, const FdSet& watcher,
              std::span<const Device> devices = {});
    // One that gives some of the requests of `all`.
    Listeners(std::unique_ptr<Listener> share, const Listeners& all, const FdSet& watcher)
        : watcher_(watcher), has_other_rails_(all.has_other_rails_) {
        listeners_.push_back(std::move(share));
    }
    // Takes over from listeners that have not started watching.
    Listeners(Listeners&& other, const FdSet& watcher) noexcept
        : listeners_(std::move(other.listeners_)),
          watcher_(watcher),
          has_other_rails_(other.has_other_rails_) {}
    Listeners(const Listeners&) = delete;
    ~Listeners();

    Address address() const { return listeners_.front()->address(); }
    // `watcher` then gives `note` whenever next() may have something.
    void start_watching(void* note = nullptr);
    // Before that: peers on this host will find only the adapter.
    void leave_shared_memory();
    std::unique_ptr<Request> next() noexcept;
    bool is_deaf() const; // as Listener's, for any of them
    bool has_other_rails() const { return has_other_rails_; }

private:
    void listen_at(const Port& port, const Address& host, const Settings& settings, bool is_last);

    std::vector<std::unique_ptr<Listener>> listeners_;
    const FdSet& watcher_;
    bool has_other_rails_ = false;
};

} // namespace ibx
