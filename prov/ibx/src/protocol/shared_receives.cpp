#include "protocol/shared_receives.h"

#include <algorithm>

#include "protocol/receive.h"

namespace ibx {

void SharedReceives::join(Endpoint& endpoint, uint64_t flags) {
    members_.push_back(&endpoint);
    endpoint.shared_receives = this;
    endpoint.shared_receive_flags = flags;
}

void SharedReceives::leave(Endpoint& endpoint) noexcept {
    std::erase(members_, &endpoint);
    endpoint.shared_receives = nullptr;
}

void SharedReceives::post(Operation& receive) {
    const bool messages_may_wait = posted_.empty();
    posted_.push_back(receive);
    if (!messages_may_wait) return;

    const auto waiting = std::find_if(members_.begin(), members_.end(), [](Endpoint* member) {
        return !member->inbox(false).unexpected.empty();
    });
    if (waiting == members_.end()) return;
    Endpoint& endpoint = **waiting;
    std::rotate(waiting, waiting + 1, members_.end()); // a busy member must not starve the others
    hand_to(endpoint);
}

void SharedReceives::hand_to(Endpoint& endpoint) {
    if (posted_.empty()) return;
    Operation& receive = posted_.pop_front();
    receive.flags |= endpoint.shared_receive_flags;
    post_receive(endpoint, receive);
}

void SharedReceives::cancel(void* context) {
    for (Operation& receive : posted_) {
        if (receive.context != context) continue;
        posted_.remove(receive);
        if (!members_.empty())
            report_unmatched(*members_.front(), receive, FI_ECANCELED, "the receive was cancelled");
        return engine_.operations.give_back(receive);
    }
}

void SharedReceives::drop_all() noexcept {
    while (!posted_.empty()) engine_.operations.give_back(posted_.pop_front());
}

} // namespace ibx
