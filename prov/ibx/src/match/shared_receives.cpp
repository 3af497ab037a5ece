#include "match/shared_receives.h"

namespace ibx {

void SharedReceives::join(Matcher& member, uint64_t flags) {
    others_.push_back(member);
    member.shared = this;
    member.shared_flags = flags;
}

void SharedReceives::pass_over(Matcher& member) noexcept {
    others_.move_to_back(member);
    member.shared = nullptr;
}

void SharedReceives::leave(Matcher& member) noexcept {
    member.unlink();
    member.shared = nullptr;
}

Matcher* SharedReceives::add(Operation& receive) {
    posted_.push_back(receive);
    by_context_.add(receive);
    while (!waiting_.empty() && waiting_.front().inbox(false).unexpected.empty())
        others_.push_back(waiting_.pop_front());
    if (waiting_.empty()) return nullptr;
    waiting_.move_to_back(waiting_.front()); // a busy member must not starve the others
    return &waiting_.back();
}

Operation* SharedReceives::take_for(Matcher& member) {
    if (!posted_.empty()) {
        posted_.front().flags |= member.shared_flags;
        return &take(posted_.front());
    }
    // One that holds a message is waiting already.
    if (member.inbox(false).unexpected.empty()) waiting_.move_to_back(member);
    return nullptr;
}

void SharedReceives::cancel(void* context) {
    Operation* receive = by_context_.find(context);
    if (!receive) return;
    if (const Matcher* member = others_.empty() ? waiting_.first() : others_.first())
        member->peers.reporter.unmatched(*receive, FI_ECANCELED, "the receive was cancelled");
    operations_.give_back(take(*receive));
}

void SharedReceives::drop_all() noexcept {
    while (!posted_.empty()) operations_.give_back(take(posted_.front()));
}

Operation& SharedReceives::take(Operation& receive) noexcept {
    posted_.remove(receive);
    by_context_.remove(receive);
    return receive;
}

} // namespace ibx
