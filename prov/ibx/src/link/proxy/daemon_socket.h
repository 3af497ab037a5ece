#pragma once

#include "link/proxy/wire.h"

// The client's side of ibx_proxyd's socket. Every Failure from here names the socket.
namespace ibx::proxy {

constexpr Duration kRedialInterval = std::chrono::milliseconds(50);

std::string daemon_name(const Settings& settings); // "ibx_proxyd at "/run/ibx/proxy.sock""

// These three never block. The first gives an empty socket while the daemon's backlog is full.
shm::Socket place_order(const Order& order, const Settings& settings);
bool take_packet(const shm::Socket& socket, std::span<std::byte> packet, const Settings& settings);
// Throws the refusal in a reply. False if the order must be placed again: it came too late, as when this
// process was stopped just after it had dialled.
bool is_granted(const Reply& reply, const Settings& settings);

// These two wait for the daemon, so they are not for the service thread.
void await_packet(const shm::Socket& socket, std::span<std::byte> packet, const Settings& settings);
struct Grant {
    shm::Socket socket;
    Reply reply;
};
Grant ask(const Order& order, const Settings& settings);

// For an order on a socket that listens. If it cannot go, closing the socket has the same effect, later.
void send_follow_up(const shm::Socket& listening, const Order& order) noexcept;

// A peer's request, which the daemon holds until it is answered or the listening socket closes.
struct ProxyRequest final : Request {
    ProxyRequest(std::shared_ptr<const shm::Socket> socket, const Call& what)
        : listening(std::move(socket)), call(what) {}
    ~ProxyRequest() override { reject({}); }

    LinkKind kind() const override { return LinkKind::proxy; }
    Bytes greeting() const override { return call.greeting.bytes(); }
    Address local_address() const override { return decode(call.local); }
    Address remote_address() const override { return decode(call.remote); }
    void reject(Bytes greeting) noexcept override;

    std::shared_ptr<const shm::Socket> listening; // null once it is answered
    Call call;
};

} // namespace ibx::proxy
