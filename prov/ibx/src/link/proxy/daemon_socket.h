#pragma once

#include "link/proxy/wire.h"

// The client's side of ibx_proxyd's socket. Every Failure from here names the socket.
namespace ibx::proxy {

std::string daemon_name(const Settings& settings); // "ibx_proxyd at "/run/ibx/proxy.sock""

shm::Socket dial_daemon(const Settings& settings);
void send_order(const shm::Socket& socket, const Order& order);

// Waits for the daemon's next packet, which must fill `packet`.
void await_packet(const shm::Socket& socket, std::span<std::byte> packet, const Settings& settings);

// Waits for the reply to an order, and throws the refusal in it, if any.
Reply await_reply(const shm::Socket& socket, const Settings& settings);
Reply ask(const shm::Socket& socket, const Order& order, const Settings& settings);

// A peer's request, which the daemon holds until `socket` answers it or closes.
struct ProxyRequest final : Request {
    ProxyRequest(shm::Socket answer_socket, const Call& what)
        : socket(std::move(answer_socket)), call(what) {}

    LinkKind kind() const override { return LinkKind::proxy; }
    Bytes greeting() const override { return call.greeting.bytes(); }
    Address local_address() const override { return decode(call.local); }
    Address remote_address() const override { return decode(call.remote); }
    void reject(Bytes greeting) noexcept override;

    shm::Socket socket;
    Call call;
};

} // namespace ibx::proxy
