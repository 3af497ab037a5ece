#include "link/device.h"
#include "link/shm/listener.h"
#include "link/shm/names.h"
#include "link/shm/shm_link.h"
#include "support/failure.h"

// The shm Driver: its one port, and the choice of a free port number for a listener.
namespace ibx::shm {
namespace {

constexpr uint16_t kFirstRandomPort = 32768;
constexpr unsigned kRandomPorts = 28232; // Linux's own range
constexpr int kPortAttempts = 1000;

std::unique_ptr<Listener> try_listen(const Address& address) {
    Socket socket = Socket::bind(socket_name(address));
    if (!socket) return nullptr;
    return std::make_unique<ShmListener>(std::move(socket), address);
}

// On one port, a listener on an address would take the callers of a listener on the wildcard.
bool would_shadow_or_be_shadowed(const Address& address) {
    const Address rival = address.is_any() ? host_address() : Address::any(address.family());
    return !Socket::bind(socket_name(rival.with_port(address.port())));
}

std::unique_ptr<Listener> listen_on_free_port(const Address& host) {
    for (int attempt = 0; attempt < kPortAttempts; ++attempt) {
        const Address address = host.with_port(kFirstRandomPort + random_bits() % kRandomPorts);
        if (would_shadow_or_be_shadowed(address)) continue;
        if (std::unique_ptr<Listener> listener = try_listen(address)) return listener;
    }
    fail(FI_EADDRINUSE, "no port is free on ", host.host(), "; close some endpoints");
}

class ShmDriver final : public Driver {
public:
    std::vector<Port> ports(const Settings&) const override {
        return {{.device = "shm",
                 .transport = "shared memory",
                 .addresses = {host_address(), loopback(AF_INET6)},
                 .prefix_length = 8,
                 .up = true,
                 .mtu = kMaxFrame}};
    }

    Device open(const Port&, const Settings& settings) const override {
        return {{.kind = LinkKind::shm, .is_local = true},
                [=] { return std::make_unique<ShmLink>(settings); }};
    }

    std::unique_ptr<Listener> listen(const Address& address, const Settings&) const override {
        if (address.port() == 0) return listen_on_free_port(address);
        if (std::unique_ptr<Listener> listener = try_listen(address)) return listener;
        fail(FI_EADDRINUSE, "another endpoint is listening on ", address,
             "; close it or choose another port");
    }
};

} // namespace
} // namespace ibx::shm

const ibx::Driver& ibx::shm_driver() {
    static const shm::ShmDriver driver;
    return driver;
}
