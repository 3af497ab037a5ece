#include "link/proxy/daemon_socket.h"
#include "link/proxy/proxy_link.h"
#include "link/shm/dropped_caller_log.h"
#include "support/log.h"

// The proxy's Driver and Listener. ibx_proxyd has the ports and does the listening, so each call here is an
// order to it.
namespace ibx::proxy {
namespace {

// Its requests share its socket, since they may outlive it.
class ProxyListener final : public Listener {
public:
    ProxyListener(Grant grant, const Settings& settings)
        : daemon_(daemon_name(settings)),
          socket_(std::make_shared<shm::Socket>(std::move(grant.socket))),
          address_(decode(grant.reply.address)) {}
    ~ProxyListener() override {
        send_follow_up(*socket_, {.kind = Order::Kind::unlisten, .call = last_call_});
    }

    Address address() const override { return address_; }
    int fd() const override { return socket_->fd(); }

    void watch(const FdSet& watcher, void* note) override {
        watcher_ = &watcher;
        watcher.add(fd(), note);
    }

    std::unique_ptr<Request> next() noexcept override try {
        Call call;
        const auto received = daemon_has_gone_ ? std::nullopt : socket_->receive(writable_bytes_of(call));
        if (!received) return nullptr;
        if (received->size != sizeof call) return lose_daemon();
        last_call_ = call.id;
        return request_for(call);
    } catch (const std::exception&) {
        return lose_daemon();
    }

private:
    std::unique_ptr<Request> request_for(const Call& call) noexcept try {
        return std::make_unique<ProxyRequest>(socket_, call);
    } catch (const std::bad_alloc& caught) {
        ProxyRequest(socket_, call).reject({});
        dropped_callers_.note(address_, caught);
        return nullptr;
    }

    std::nullptr_t lose_daemon() noexcept {
        log::error(daemon_, " has gone, so peers cannot reach ", address_,
                   "; restart it and open a new endpoint");
        daemon_has_gone_ = true;
        if (watcher_) watcher_->remove(fd());
        return nullptr;
    }

    std::string daemon_;
    std::shared_ptr<const shm::Socket> socket_;
    Address address_;
    const FdSet* watcher_ = nullptr;
    uint64_t last_call_ = 0;
    bool daemon_has_gone_ = false;
    shm::DroppedCallerLog dropped_callers_;
};

class ProxyDriver final : public Driver {
public:
    std::vector<Port> ports(const Settings& settings) const override {
        const Grant grant = ask({.kind = Order::Kind::ports}, settings);
        std::vector<Port> ports(grant.reply.port_count);
        for (Port& port : ports) {
            PortRecord record;
            await_packet(grant.socket, writable_bytes_of(record), settings);
            port = record.port();
        }
        return ports;
    }

    Device open(const Port& port, const Settings& settings) const override {
        return {{LinkKind::proxy}, [=] { return open_proxy_link(port, settings); }};
    }

    std::unique_ptr<Listener> listen(const Address& address, const Settings& settings) const override {
        return std::make_unique<ProxyListener>(
            ask({.kind = Order::Kind::listen, .local = shm::encode(address)}, settings), settings);
    }
};

} // namespace
} // namespace ibx::proxy

const ibx::Driver& ibx::proxy_driver() {
    static const proxy::ProxyDriver driver;
    return driver;
}
