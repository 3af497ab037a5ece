#include "client.h"

#include "link/shm/listener.h"
#include "link/shm/shm_link.h"
#include "support/failure.h"
#include "support/log.h"

namespace ibx::proxyd {
namespace {

using proxy::bytes_of;
using proxy::Order;

// The most that one connection can come to hold: both rings, and the frames that wait on either side.
constexpr size_t kConnectionMemory = 3 << 20;
static_assert(shm::kSegmentBytes < kConnectionMemory);

// Sockets that have yet to say what they want, or that are about to be told of a limit.
constexpr size_t kSpareConversations = 64;

constexpr uint16_t kFirstUnprivilegedPort = 1024;

} // namespace

Loop::DrivenLink& Adapters::link_for(const Order& order) {
    const auto is_wanted = [&](const Port& port) {
        return port.device == order.device.text() && port.number == order.port_number;
    };
    for (Open& open : open_) {
        if (is_wanted(open.port)) return open.link;
    }
    for (const Port& port : verbs_driver().ports(settings_)) {
        if (is_wanted(port)) return open_.emplace_back(loop_, port, settings_).link;
    }
    fail(FI_ENODEV, "there is no adapter ", quote(order.device.text()));
}

void send_refusal(const shm::Socket& socket, const std::exception& cause) noexcept try {
    socket.send(
        bytes_of(proxy::Reply{.error = uint16_t(code_of(cause)), .reason = proxy::Field<230>(cause.what())}),
        {});
} catch (const std::exception&) {
    // The client is not reading, so the hang-up must do.
}

void Client::check_limits() const {
    size_t others = relays_.size();
    for (const Conversation& conversation : conversations_) others += bool(conversation.listener);
    if (others >= around_.options.most_connections) {
        fail(FI_ENOSPC, "past --max-connections ", around_.options.most_connections);
    }
    if (relays_.size() >= around_.options.most_memory / kConnectionMemory) {
        fail(FI_ENOSPC, "past --max-memory ", around_.options.most_memory);
    }
}

Client::Conversation& Client::converse(shm::Socket& socket) {
    if (conversations_.size() + relays_.size() >= around_.options.most_connections + kSpareConversations) {
        fail(FI_ENOSPC, "past --max-connections ", around_.options.most_connections);
    }
    std::list<Conversation> added(1);
    Conversation& conversation = added.back();
    conversation.socket = std::move(socket);
    conversation.socket_watch.emplace(around_.loop, conversation.socket.fd(),
                                      [this, &conversation] { hear(conversation); });
    conversations_.splice(conversations_.end(), added);
    return conversation;
}

void Client::hear(Conversation& conversation) noexcept {
    try {
        // A listening client has nothing more to say, so this is its hang-up.
        const bool goes_on = !conversation.listener &&
                             (conversation.order ? start_relay(conversation) : take_order(conversation));
        if (goes_on) return;
    } catch (const std::exception& caught) {
        if (code_of(caught) != FI_EADDRINUSE)
            log::error("refused process ", process_.pid, ": ", caught.what());
        if (conversation.socket) send_refusal(conversation.socket, caught);
    }
    conversations_.remove_if([&](const Conversation& each) { return &each == &conversation; });
}

// This and start_relay() say whether the conversation goes on.
bool Client::take_order(Conversation& conversation) {
    std::array<std::byte, sizeof(Order) + 1> packet;
    const auto received = conversation.socket.receive(packet);
    if (!received) return true;
    if (received->size == 0) return false;
    const Order& order = conversation.order.emplace(
        Order::parse(Bytes(packet).first(std::min(received->size, packet.size()))));
    const bool answers = order.kind == Order::Kind::accept || order.kind == Order::Kind::reject;
    if (answers != bool(conversation.request)) proxy::malformed("an order came on the wrong kind of socket");

    if (order.kind == Order::Kind::ports) list_ports(conversation);
    if (order.kind == Order::Kind::listen) listen(conversation);
    if (order.kind == Order::Kind::reject) conversation.request->reject(order.greeting.bytes());
    return order.kind != Order::Kind::ports && order.kind != Order::Kind::reject;
}

void Client::list_ports(const Conversation& conversation) const {
    const std::vector<Port> ports = verbs_driver().ports(around_.settings);
    if (ports.empty()) fail(FI_ENODEV, "the daemon finds no RDMA adapter; run ibx_info --check beside it");
    conversation.socket.send(bytes_of(proxy::Reply{.port_count = uint16_t(ports.size())}), {});
    for (const Port& port : ports) conversation.socket.send(bytes_of(proxy::PortRecord::of(port)), {});
}

void Client::listen(Conversation& conversation) {
    check_limits();
    const Address wanted = decode(conversation.order->local);
    if (wanted.port() != 0 && wanted.port() < kFirstUnprivilegedPort) {
        fail(FI_EACCES, "ports below 1024 are not served; choose a higher one");
    }
    conversation.listener = verbs_driver().listen(wanted, around_.settings);
    conversation.listener_watch.emplace(around_.loop, conversation.listener->fd(),
                                        [this, &conversation] { pass_requests_on(conversation); });
    conversation.socket.send(bytes_of(proxy::Reply{.address = shm::encode(conversation.listener->address())}),
                             {});
}

// A request that is dropped here is refused, and its sender tries again.
void Client::pass_requests_on(Conversation& listening) noexcept {
    while (std::unique_ptr<Request> request = listening.listener->next()) {
        try {
            auto [own_end, clients_end] = shm::Socket::pair();
            const proxy::Call call{shm::encode(request->local_address()),
                                   shm::encode(request->remote_address()),
                                   proxy::Greeting(request->greeting())};
            converse(own_end).request = std::move(request);
            listening.socket.send(bytes_of(call), std::array{clients_end.fd()});
        } catch (const std::exception& caught) {
            log::error("dropped a request for process ", process_.pid, ": ", caught.what());
        }
    }
}

bool Client::start_relay(Conversation& conversation) {
    std::optional<shm::ReceivedHandshake> handshake = shm::receive_handshake(conversation.socket);
    if (!handshake) return true;
    if (handshake->kind != shm::Handshake::Kind::connect) proxy::malformed("no rings came after the order");
    conversation.socket_watch.reset();
    auto rings = std::make_unique<shm::ShmRequest>(std::move(conversation.socket), std::move(*handshake));

    const Order& order = *conversation.order;
    ConnectionHandle peer;
    try {
        check_limits();
        if (!rings_) {
            rings_.emplace(around_.loop, std::make_unique<shm::ShmLink>(around_.settings, LinkKind::proxy),
                           Loop::DrivenLink::Side::client);
        }
        const Loop::DrivenLink& link = around_.adapters.link_for(order);
        peer = conversation.request ? link->accept(std::move(conversation.request), order.greeting.bytes())
                                    : link->connect(decode(order.local).with_port(0), decode(order.remote),
                                                    order.greeting.bytes());
        if (!peer) fail(FI_EHOSTUNREACH, "the adapter cannot reach the address");
    } catch (const std::exception& caught) {
        rings->reject(bytes_of(
            proxy::Refusal{uint16_t(code_of(caught)), proxy::Field<kMaxGreeting - 4>(caught.what())}));
        throw;
    }
    relays_.emplace_back((*rings_)->accept(std::move(rings), {}), std::move(peer));
    return false;
}

void Client::forget_finished_relays() {
    relays_.remove_if([](const Relay& relay) { return relay.finished(); });
}

} // namespace ibx::proxyd
