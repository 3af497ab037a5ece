// A client's listeners, and the peers' requests that wait for its answer.

#include "client.h"
#include "support/failure.h"

namespace ibx::proxyd {
namespace {

// So that neither a crowd of peers nor a talkative client can keep the thread.
constexpr int kRequestsAtOnce = 64;
constexpr int kFollowUpsAtOnce = 1024;

constexpr auto kResendInterval = std::chrono::milliseconds(50);

} // namespace

void Client::listen(Conversation& conversation) {
    conversation.listener = verbs_driver().listen(decode(conversation.order.local), around_.settings);
    conversation.listener_watch.emplace(around_.loop, conversation.listener->fd(),
                                        [this, &conversation] { hold_requests(conversation); });
    conversation.first_call = conversation.next_to_send = conversation.next_call = 1 + random_bits() / 2;
    move_to(listening_, conversation);
    conversation.socket.send(
        proxy::bytes_of(proxy::Reply{.address = shm::encode(conversation.listener->address())}));
}

// A request that is dropped here is refused, and its sender tries again.
void Client::hold_requests(Conversation& listening) noexcept {
    for (int requests = 0; requests < kRequestsAtOnce; ++requests) {
        std::unique_ptr<Request> request = listening.listener->next();
        if (!request) break;
        try {
            check_room_for_one_more();
            requests_.emplace(listening.next_call, std::move(request));
            ++listening.next_call;
        } catch (const std::exception& caught) {
            around_.refusals.error("dropped a request for process ", process_.pid, ": ", caught.what());
        }
    }
    send_calls(listening);
}

void Client::send_calls(Conversation& listening) noexcept try {
    for (; listening.next_to_send < listening.next_call; ++listening.next_to_send) {
        const auto held = requests_.find(listening.next_to_send);
        if (held == requests_.end()) continue;
        const Request& request = *held->second;
        listening.socket.send(proxy::bytes_of(proxy::Call{held->first, shm::encode(request.local_address()),
                                                          shm::encode(request.remote_address()),
                                                          proxy::Greeting(request.greeting())}));
    }
} catch (const std::exception&) {
    next_look_ = std::min(next_look_, now() + kResendInterval); // the client is not reading
}

void Client::take_follow_ups(Conversation& listening) {
    for (int orders = 0; orders < kFollowUpsAtOnce; ++orders) {
        const std::optional<proxy::Order> order = receive_order(listening.socket);
        if (!order) return;
        if (order->kind == proxy::Order::Kind::unlisten) {
            listening.listener_watch.reset();
            listening.listener.reset();
            refuse_requests(listening, order->call + 1);
        } else if (order->kind != proxy::Order::Kind::reject) {
            proxy::malformed("an order came on the wrong kind of socket");
        } else if (const auto held = requests_.extract(order->call); held && order->greeting.size > 0) {
            held.mapped()->reject(order->greeting.bytes());
        }
    }
}

void Client::refuse_requests(const Conversation& listening, uint64_t from) noexcept {
    from = std::clamp(from, listening.first_call, listening.next_call);
    requests_.erase(requests_.lower_bound(from), requests_.lower_bound(listening.next_call));
}

} // namespace ibx::proxyd
