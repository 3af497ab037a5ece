#include "match/shared_receives.h"

#include "protocol/receive.h"

namespace ibx {

void SharedReceives::join(Endpoint& endpoint, uint64_t flags) {
    others_.push_back(endpoint);
    endpoint.shared_receives = this;
    endpoint.shared_receive_flags = flags;
}

void SharedReceives::leave(Endpoint& endpoint) noexcept {
    List<Endpoint, Sharing>::remove(endpoint);
    endpoint.shared_receives = nullptr;
}

void SharedReceives::post(Operation& receive) {
    posted_.push_back(receive);
    by_context_.add(receive);
    while (!waiting_.empty()) {
        Endpoint& member = waiting_.pop_front();
        if (member.inbox(false).unexpected.empty()) {
            others_.push_back(member);
            continue;
        }
        waiting_.push_back(member); // a busy member must not starve the others
        return hand_to(member);
    }
}

void SharedReceives::hand_to(Endpoint& endpoint) {
    if (posted_.empty()) {
        if (!endpoint.inbox(false).unexpected.empty()) return; // it is waiting already
        List<Endpoint, Sharing>::remove(endpoint);
        return waiting_.push_back(endpoint);
    }
    Operation& receive = take(posted_.front());
    receive.flags |= endpoint.shared_receive_flags;
    post_receive(endpoint, receive);
}

void SharedReceives::cancel(void* context) {
    Operation* receive = by_context_.find(context);
    if (!receive) return;
    if (Endpoint* member = others_.empty() ? waiting_.first() : others_.first()) {
        report_unmatched(*member, *receive, FI_ECANCELED, "the receive was cancelled");
    }
    engine_.operations.give_back(take(*receive));
}

void SharedReceives::drop_all() noexcept {
    while (!posted_.empty()) engine_.operations.give_back(take(posted_.front()));
}

Operation& SharedReceives::take(Operation& receive) noexcept {
    posted_.remove(receive);
    by_context_.remove(receive);
    return receive;
}

} // namespace ibx
