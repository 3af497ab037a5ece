#include "link/proxy/daemon_socket.h"

#include "support/failure.h"
#include "support/log.h"

namespace ibx::proxy {

std::string daemon_name(const Settings& settings) { return "ibx_proxyd at " + quote(settings.proxy_socket); }

shm::Socket dial_daemon(const Settings& settings) {
    shm::Socket socket;
    try {
        socket = shm::Socket::dial(settings.proxy_socket);
    } catch (const Failure& failure) {
        fail(failure.code(), "cannot reach ", daemon_name(settings), ": ", failure.what(),
             failure.code() == FI_EACCES ? "; start it with --allow-user for this user" : "");
    }
    if (socket) return socket;
    fail(FI_ENODEV, "there is no ", daemon_name(settings),
         "; start it, or set FI_IBX_PROXY_SOCKET to its socket");
}

// A daemon that has hung up already has left its reason as the reply.
void send_order(const shm::Socket& socket, const Order& order) { socket.send(bytes_of(order), {}); }

void await_packet(const shm::Socket& socket, std::span<std::byte> packet, const Settings& settings) {
    for (const TimePoint deadline = now() + settings.connect_timeout; now() < deadline;) {
        const auto received = socket.receive(packet);
        if (received && received->size == packet.size()) return;
        if (received)
            fail(FI_ECONNABORTED, daemon_name(settings), " hung up or answered nonsense; see its log");
        wait_readable(socket.fd(), deadline);
    }
    fail(FI_ETIMEDOUT, daemon_name(settings), " did not answer within FI_IBX_CONNECT_TIMEOUT");
}

Reply await_reply(const shm::Socket& socket, const Settings& settings) {
    Reply reply;
    await_packet(socket, std::as_writable_bytes(std::span(&reply, 1)), settings);
    if (reply.error) fail(reply.error, daemon_name(settings), " refused: ", quote(reply.reason.text()));
    return reply;
}

Reply ask(const shm::Socket& socket, const Order& order, const Settings& settings) {
    send_order(socket, order);
    return await_reply(socket, settings);
}

void ProxyRequest::reject(Bytes greeting) noexcept {
    try {
        send_order(socket, {.kind = Order::Kind::reject, .greeting = Greeting(greeting)});
    } catch (const std::exception& caught) {
        log::info("refusing ", remote_address(), " without a greeting: ", caught.what());
    }
    socket = {};
}

} // namespace ibx::proxy
