#include "client.h"

#include "link/shm/listener.h"
#include "link/shm/shm_link.h"
#include "link/verbs/wire.h"
#include "support/failure.h"

namespace ibx::proxyd {
namespace {

using proxy::bytes_of;
using proxy::Order;

// Sockets that have yet to say what they want, or that are about to be told of a limit.
constexpr size_t kSpareConversations = 64;

constexpr const char* kSilence = "nothing came within the daemon's FI_IBX_CONNECT_TIMEOUT";

constexpr uint16_t kFirstUnprivilegedPort = 1024;

// A verbs link's completion queue, its shared receive queue and its first buffers.
constexpr size_t kMemoryPerLink = 4 << 20;

// The most that one connection can come to hold: its rings, the client's requests, a full send queue, and
// a window of the peer's frames. With private receive buffers, that window is there twice.
size_t memory_per_connection(const Settings& settings) {
    constexpr size_t kByDefault = 4 << 20, kSendSlots = 63, kDefaultCredits = 128;
    static_assert(shm::kSegmentBytes + (proxy::kWindow + kSendSlots + kDefaultCredits) * verbs::kBufferSize <=
                  kByDefault);
    return kByDefault + 2 * verbs::kBufferSize * settings.credits.value_or(0);
}

} // namespace

void send_refusal(const shm::Socket& socket, int error, const char* reason) noexcept try {
    socket.send(bytes_of(proxy::Reply{.error = uint16_t(error), .reason = proxy::Reason(reason)}), {});
} catch (const std::exception&) {
    // The client is not reading, so the hang-up must do.
}

// The order is among those counted.
void Client::check_limits(const Order& order) const {
    const Options& options = around_.options;
    size_t listeners = 0, connections = relays_.size();
    std::set<Adapters::PortName> links = adapters_.in_use();
    for (const Conversation& each : conversations_) {
        if (!each.order) continue;
        const bool listens = each.order->kind == Order::Kind::listen;
        ++(listens ? listeners : connections);
        if (!listens) links.emplace(each.order->device.text(), each.order->port_number);
    }
    if (listeners + connections > options.most_connections) {
        fail(FI_ENOSPC, "a process may have ", options.most_connections,
             " connections and listeners; raise the daemon's --max-connections");
    }
    const size_t for_connections =
        options.most_memory - std::min(options.most_memory, links.size() * kMemoryPerLink);
    if (const size_t most = for_connections / memory_per_connection(around_.settings); connections > most)
        fail(FI_ENOSPC, "a process has memory for ", most, " connections; raise the daemon's --max-memory");
    const uint16_t port = order.kind == Order::Kind::accept ? 0 : decode(order.local).port();
    if (port != 0 && port < kFirstUnprivilegedPort)
        fail(FI_EACCES, "ports below 1024 are not served; choose a higher one");
}

Client::Conversation& Client::converse(shm::Socket& socket) {
    if (const size_t most = around_.options.most_connections + kSpareConversations;
        conversations_.size() + relays_.size() >= most) {
        fail(FI_ENOSPC, "a process may have ", most, " sockets open; raise the daemon's --max-connections");
    }
    std::list<Conversation> added(1);
    Conversation& conversation = added.back();
    conversation.socket = std::move(socket);
    conversation.socket_watch.emplace(around_.loop, conversation.socket.fd(),
                                      [this, &conversation] { hear(conversation); });
    conversations_.splice(conversations_.end(), added);
    return conversation;
}

void Client::await_packet(Conversation& conversation) {
    conversation.deadline = now() + around_.settings.connect_timeout;
    next_deadline_ = std::min(next_deadline_, conversation.deadline);
}

TimePoint Client::expire(TimePoint now) noexcept {
    if (now < next_deadline_) return next_deadline_;
    next_deadline_ = kNever;
    conversations_.remove_if([&](const Conversation& each) {
        if (now < each.deadline) {
            next_deadline_ = std::min(next_deadline_, each.deadline);
            return false;
        }
        around_.refusals.error("closed a socket of process ", process_.pid, ": ", kSilence);
        send_refusal(each.socket, FI_ETIMEDOUT, kSilence);
        return true;
    });
    return next_deadline_;
}

void Client::hear(Conversation& conversation) noexcept {
    try {
        // A listening client has nothing more to say, so this is its hang-up.
        const bool goes_on = !conversation.listener &&
                             (conversation.order ? start_relay(conversation) : take_order(conversation));
        if (goes_on) return;
    } catch (const std::exception& caught) {
        // A port that is taken and a connect that was called off are everyday events.
        if (code_of(caught) != FI_EADDRINUSE && code_of(caught) != FI_ECONNREFUSED)
            around_.refusals.error("refused process ", process_.pid, ": ", caught.what());
        if (conversation.socket) send_refusal(conversation.socket, code_of(caught), caught.what());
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

    if (order.kind == Order::Kind::ports) {
        list_ports(conversation);
        return false;
    }
    if (order.kind == Order::Kind::reject) {
        conversation.request->reject(order.greeting.bytes());
        return false;
    }
    check_limits(order);
    order.kind == Order::Kind::listen ? listen(conversation) : invite_rings(conversation);
    return true;
}

void Client::list_ports(const Conversation& conversation) const {
    const std::vector<Port> ports = verbs_driver().ports(around_.settings);
    if (ports.empty()) fail(FI_ENODEV, "the daemon finds no RDMA adapter; run ibx_info --check beside it");
    conversation.socket.send(bytes_of(proxy::Reply{.port_count = uint16_t(ports.size())}), {});
    for (const Port& port : ports) conversation.socket.send(bytes_of(proxy::PortRecord::of(port)), {});
}

void Client::listen(Conversation& conversation) {
    conversation.deadline = kNever;
    conversation.listener = verbs_driver().listen(decode(conversation.order->local), around_.settings);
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
            around_.refusals.error("dropped a request for process ", process_.pid, ": ", caught.what());
        }
    }
}

void Client::invite_rings(Conversation& conversation) {
    await_packet(conversation);
    if (!rings_) {
        rings_.emplace(around_.loop, std::make_unique<shm::ShmLink>(around_.settings, LinkKind::proxy),
                       Loop::DrivenLink::Side::client);
    }
    conversation.socket.send(bytes_of(proxy::Reply{}), {});
}

bool Client::start_relay(Conversation& conversation) {
    std::optional<shm::ReceivedHandshake> handshake = shm::receive_handshake(conversation.socket);
    if (!handshake) return true;
    if (handshake->kind != shm::Handshake::Kind::connect) proxy::malformed("no rings came after the order");
    conversation.socket_watch.reset();
    auto rings = std::make_unique<shm::ShmRequest>(std::move(conversation.socket), std::move(*handshake));
    Relay& relay = relays_.emplace_back((*rings_)->accept(std::move(rings), {}));

    const Order& order = *conversation.order;
    try {
        const std::shared_ptr<Adapter> adapter = adapters_.share(order.device.text(), order.port_number);
        const Loop::DrivenLink& link = adapter->link();
        const Bytes greeting = order.greeting.bytes();
        relay.join(adapter, conversation.request
                                ? link->accept(std::move(conversation.request), greeting)
                                : link->connect(decode(order.local), decode(order.remote), greeting));
    } catch (const std::exception& caught) {
        relay.end_peer(code_of(caught), caught.what());
        throw;
    }
    return false;
}

void Client::forget_finished_relays() {
    relays_.remove_if([](const Relay& relay) { return relay.finished(); });
}

} // namespace ibx::proxyd
