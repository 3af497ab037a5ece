#include "link/proxy/daemon_socket.h"

#include "support/countdown.h"
#include "support/failure.h"
#include "support/log.h"

namespace ibx::proxy {
namespace {

[[noreturn]] void time_out(const Settings& settings) {
    fail(FI_ETIMEDOUT, daemon_name(settings), " did not answer within FI_IBX_CONNECT_TIMEOUT");
}

} // namespace

std::string daemon_name(const Settings& settings) { return "ibx_proxyd at " + quote(settings.proxy_socket); }

shm::Socket place_order(const Order& order, const Settings& settings) {
    shm::Socket socket;
    try {
        socket = shm::Socket::dial(settings.proxy_socket);
    } catch (const Failure& failure) {
        if (failure.code() == FI_EAGAIN) return {};
        fail(failure.code(), "cannot reach ", daemon_name(settings), ": ", failure.what(),
             failure.code() == FI_EACCES ? "; start it with --allow-user for this user" : "");
    }
    if (!socket) {
        fail(FI_ENODEV, "there is no ", daemon_name(settings),
             "; start it, or set FI_IBX_PROXY_SOCKET to its socket");
    }
    socket.send(bytes_of(order)); // a daemon that has hung up already has left its reason as the reply
    return socket;
}

bool take_packet(const shm::Socket& socket, std::span<std::byte> packet, const Settings& settings) {
    const auto received = socket.receive(packet);
    if (received && received->size != packet.size())
        fail(FI_ECONNABORTED, daemon_name(settings), " hung up or answered nonsense; see its log");
    return received.has_value();
}

bool is_granted(const Reply& reply, const Settings& settings) {
    if (reply.error == 0 || reply.error == FI_ETIMEDOUT) return reply.error == 0;
    fail(reply.error, daemon_name(settings), " refused: ", quote(reply.reason.text()));
}

void await_packet(const shm::Socket& socket, std::span<std::byte> packet, const Settings& settings) {
    for (Countdown countdown(settings.connect_timeout); !take_packet(socket, packet, settings);) {
        if (countdown.expired()) time_out(settings);
        wait_readable(socket.fd(), countdown.next_look());
    }
}

Grant ask(const Order& order, const Settings& settings) {
    for (Countdown countdown(settings.connect_timeout);;) {
        if (Grant grant{place_order(order, settings)}; grant.socket) {
            await_packet(grant.socket, writable_bytes_of(grant.reply), settings);
            if (is_granted(grant.reply, settings)) return grant;
        }
        if (countdown.expired()) time_out(settings);
        wait_readable(-1, now() + kRedialInterval);
    }
}

void send_follow_up(const shm::Socket& listening, const Order& order) noexcept try {
    listening.send(bytes_of(order));
} catch (const std::exception& caught) {
    log::info("ibx_proxyd takes no more orders for now: ", caught.what());
}

void ProxyRequest::reject(Bytes greeting) noexcept {
    if (!listening) return;
    send_follow_up(*listening,
                   {.kind = Order::Kind::reject, .call = call.id, .greeting = Greeting(greeting)});
    listening.reset();
}

} // namespace ibx::proxy
