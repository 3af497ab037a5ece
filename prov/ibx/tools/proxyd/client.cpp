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

// The most that one connection can come to hold: its rings, the client's requests, a full send queue, a
// window of frames that are kept for replay, and one of the peer's. With private receive buffers, that is
// there twice.
size_t memory_per_connection(const Settings& settings) {
    constexpr size_t kByDefault = 5 << 20, kSendSlots = 63, kDefaultCredits = 128;
    static_assert(shm::kSegmentBytes +
                      (proxy::kWindow + kSendSlots + 2 * kDefaultCredits) * verbs::kBufferSize <=
                  kByDefault);
    return kByDefault + 3 * verbs::kBufferSize * settings.credits.value_or(0);
}

Adapters::PortName port_of(const Order& order) { return {order.device.text(), order.port_number}; }

} // namespace

std::optional<Order> receive_order(const shm::Socket& socket) {
    std::array<std::byte, sizeof(Order) + 1> packet;
    const auto received = socket.receive(packet);
    if (!received) return std::nullopt;
    if (received->ended) fail(FI_ECONNREFUSED, "it has closed the socket");
    return Order::parse(Bytes(packet).first(std::min(received->size, packet.size())));
}

void send_refusal(const shm::Socket& socket, int error, const char* reason) noexcept try {
    socket.send(bytes_of(proxy::Reply{.error = uint16_t(error), .reason = proxy::Reason(reason)}));
} catch (const std::exception&) {
    // The client is not reading, so it learns only of the hang-up.
}

// A process that leaves descriptors unread still counts as a client. Otherwise it could start afresh and
// leave ever more.
bool Client::holds_nothing() const {
    return silent_.empty() && ordered_.empty() && listening_.empty() && relays_.empty() &&
           !(rings_ && static_cast<shm::ShmLink&>(**rings_).has_unread_segments());
}

void Client::check_room_for_one_more() const {
    const size_t most = around_.options.most_connections + kSpareConversations;
    if (silent_.size() + ordered_.size() + listening_.size() + relays_.size() + requests_.size() < most)
        return;
    fail(FI_ENOSPC, "a process may have ", most,
         " sockets and requests open; raise the daemon's --max-connections");
}

// As if the order had been granted.
void Client::check_limits(const Order& order) const {
    const Options& options = around_.options;
    const bool listens = order.kind == Order::Kind::listen;
    const size_t listeners = listening_.size() + listens;
    const size_t connections = relays_.size() + ordered_.size() + !listens;
    std::set<Adapters::PortName> links = adapters_.in_use();
    for (const auto& [port, count] : ordered_ports_) links.insert(port);
    if (!listens) links.insert(port_of(order));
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

void Client::add(shm::Socket& socket) {
    check_room_for_one_more();
    Conversations added;
    Conversation& conversation = added.emplace_back(around_.settings.connect_timeout);
    conversation.stage = &added;
    conversation.place = added.begin();
    conversation.socket_watch.emplace(around_.loop, socket.fd(),
                                      [this, &conversation] { hear(conversation); });
    conversation.socket = std::move(socket);
    move_to(silent_, conversation);
    next_look_ = std::min(next_look_, conversation.silence.next_look());
}

void Client::move_to(Conversations& stage, Conversation& conversation) noexcept {
    stage.splice(stage.end(), *std::exchange(conversation.stage, &stage), conversation.place);
}

void Client::end(Conversation& conversation) noexcept {
    if (conversation.stage == &listening_) refuse_requests(conversation, conversation.first_call);
    if (conversation.stage == &ordered_ && --conversation.port->second == 0)
        ordered_ports_.erase(conversation.port);
    conversation.stage->erase(conversation.place);
}

// Only the order has a deadline, and a client that missed it places the order again. So one that is stopped
// loses nothing.
TimePoint Client::tidy(TimePoint now) noexcept {
    if (now < next_look_) return next_look_;
    next_look_ = kNever;
    silent_.remove_if([&](Conversation& each) {
        if (!each.silence.expired()) {
            next_look_ = std::min(next_look_, each.silence.next_look());
            return false;
        }
        around_.refusals.error("closed a socket of process ", process_.pid, ": ", kSilence);
        send_refusal(each.socket, FI_ETIMEDOUT, kSilence);
        return true;
    });
    for (Conversation& each : listening_) send_calls(each);
    return next_look_;
}

void Client::hear(Conversation& conversation) noexcept {
    try {
        if (conversation.stage == &silent_) {
            if (take_order(conversation)) return;
        } else if (conversation.stage == &ordered_) {
            if (start_relay(conversation)) return;
        } else {
            return take_follow_ups(conversation);
        }
    } catch (const std::exception& caught) {
        // A port that is taken and a socket that was closed are everyday events.
        if (code_of(caught) != FI_EADDRINUSE && code_of(caught) != FI_ECONNREFUSED)
            around_.refusals.error("refused process ", process_.pid, ": ", caught.what());
        if (conversation.socket) send_refusal(conversation.socket, code_of(caught), caught.what());
    }
    end(conversation);
}

// This and start_relay() say whether the conversation goes on.
bool Client::take_order(Conversation& conversation) {
    const std::optional<Order> order = receive_order(conversation.socket);
    if (!order) return true;
    conversation.order = *order;
    if (order->kind > Order::Kind::accept) proxy::malformed("an order came on the wrong kind of socket");
    if (order->kind == Order::Kind::ports) {
        list_ports(conversation);
        return false;
    }
    if (order->kind == Order::Kind::accept) {
        const auto held = requests_.extract(order->call);
        if (!held) fail(FI_ECONNREFUSED, "no such request waits for this process");
        conversation.request = std::move(held.mapped());
    }
    check_limits(*order);
    if (order->kind == Order::Kind::listen) {
        listen(conversation);
    } else {
        invite_rings(conversation);
    }
    return true;
}

void Client::list_ports(const Conversation& conversation) const {
    std::vector<Port> ports = verbs_driver().ports(around_.settings);
    for (Port& port : ports) {
        if (!port.uses_rdma_cm) port.addresses.clear(); // a client's names have no locator
    }
    if (ports.empty()) fail(FI_ENODEV, "the daemon finds no RDMA adapter; run ibx_info --check beside it");
    conversation.socket.send(bytes_of(proxy::Reply{.port_count = uint16_t(ports.size())}));
    for (const Port& port : ports) conversation.socket.send(bytes_of(proxy::PortRecord::of(port)));
}

void Client::invite_rings(Conversation& conversation) {
    if (!rings_) {
        rings_.emplace(around_.loop, std::make_unique<shm::ShmLink>(around_.settings, LinkKind::proxy),
                       Loop::DrivenLink::Side::client);
    }
    conversation.port = ordered_ports_.try_emplace(port_of(conversation.order)).first;
    ++conversation.port->second;
    move_to(ordered_, conversation);
    conversation.socket.send(bytes_of(proxy::Reply{}));
}

bool Client::start_relay(Conversation& conversation) {
    std::optional<shm::ReceivedHandshake> handshake = shm::receive_handshake(conversation.socket);
    if (!handshake) return true;
    if (handshake->kind != shm::Handshake::Kind::connect) proxy::malformed("no rings came after the order");
    conversation.socket_watch.reset();
    auto rings = std::make_unique<shm::ShmRequest>(std::move(conversation.socket), std::move(*handshake));
    Relay& relay = Relay::add_to(relays_, (*rings_)->accept(std::move(rings), {}));

    const Order& order = conversation.order;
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

} // namespace ibx::proxyd
