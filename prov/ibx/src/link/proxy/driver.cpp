#include "link/proxy/daemon_socket.h"
#include "link/proxy/proxy_link.h"
#include "support/log.h"

namespace ibx::proxy {
namespace {

// The daemon listens for as long as the socket is open.
class ProxyListener final : public Listener {
public:
    ProxyListener(const Address& wanted, const Settings& settings)
        : daemon_(daemon_name(settings)),
          socket_(dial_daemon(settings)),
          address_(decode(
              ask(socket_, {.kind = Order::Kind::listen, .local = shm::encode(wanted)}, settings).address)) {
        watched_.add(socket_.fd());
    }

    Address address() const override { return address_; }
    int fd() const override { return watched_.fd(); }

    std::unique_ptr<Request> next() noexcept override try {
        Call call;
        auto received = socket_ ? socket_.receive(std::as_writable_bytes(std::span(&call, 1))) : std::nullopt;
        if (!received) return nullptr;
        if (received->size == sizeof call && received->fds[0]) {
            return std::make_unique<ProxyRequest>(shm::Socket(std::move(received->fds[0])), call);
        }
        log::error(daemon_, " has gone, so peers cannot reach ", address_,
                   "; restart it and open a new endpoint");
        watched_.remove(socket_.fd());
        socket_ = {};
        return nullptr;
    } catch (const std::exception& caught) {
        log::error("dropped a connection to ", address_, ": ", caught.what());
        return nullptr;
    }

private:
    std::string daemon_;
    shm::Socket socket_;
    Address address_;
    FdSet watched_;
};

class ProxyDriver final : public Driver {
public:
    std::vector<Port> ports(const Settings& settings) const override {
        const shm::Socket socket = dial_daemon(settings);
        std::vector<Port> ports(ask(socket, {.kind = Order::Kind::ports}, settings).port_count);
        for (Port& port : ports) {
            PortRecord record;
            await_packet(socket, std::as_writable_bytes(std::span(&record, 1)), settings);
            port = record.port();
        }
        return ports;
    }

    std::unique_ptr<Link> open(const Port& port, const Settings& settings) const override {
        return open_proxy_link(port, settings);
    }

    std::unique_ptr<Listener> listen(const Address& address, const Settings& settings) const override {
        return std::make_unique<ProxyListener>(address, settings);
    }
};

} // namespace
} // namespace ibx::proxy

const ibx::Driver& ibx::proxy_driver() {
    static const proxy::ProxyDriver driver;
    return driver;
}
