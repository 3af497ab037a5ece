#include "match/posted_receives.h"

#include <algorithm>

namespace ibx {

Operation* PostedReceives::find(uint64_t tag, const Peer& source) noexcept {
    if (Operation* older = find_hashed(tag, source)) return older;
    for (Operation& receive : queue_) {
        if (accepts(receive, tag, source)) return &receive;
        hash(receive);
    }
    return nullptr;
}

Operation* PostedReceives::find_hashed(uint64_t tag, const Peer& source) const {
    if (hashed_count_ == 1) return accepts(hashed_.front(), tag, source) ? &hashed_.front() : nullptr;
    Operation* best = nullptr;
    for (const Group& group : std::span(groups_.data(), groups_used_)) {
        if (group.count == 0) continue;
        for (Operation& receive : group.buckets[group.pattern.key(tag, &source)]) {
            if (!accepts(receive, tag, source)) continue;
            if (!best || receive.as_receive().sequence < best->as_receive().sequence) best = &receive;
            break;
        }
    }
    return best;
}

void PostedReceives::Group::add(Operation& receive) noexcept {
    // Sparse, since most look-ups are for a receive that is not here.
    buckets.add(receive, 4 * count,
                [this](const Operation& item) { return pattern.key(item.tag(), item.peer); });
}

[[gnu::noinline]] void PostedReceives::hash(Operation& receive) noexcept {
    Group& group = group_for({receive.as_receive().ignore, receive.peer});
    ++group.count;
    ++hashed_count_;
    receive.as_receive().sequence = next_sequence_++;
    receive.as_receive().group = &group - groups_.data();
    queue_.remove(receive);
    hashed_.push_back(receive);
    group.add(receive);
}

void PostedReceives::forget_hashed(Operation& receive) noexcept {
    hashed_.remove(receive);
    by_source_.remove(receive);
    by_context_.remove(receive);
    if (Group& group = groups_[receive.as_receive().group]; --group.count == 0) group.buckets.shrink();
    if (--hashed_count_ == 0) by_source_.shrink();
}

PostedReceives::Group& PostedReceives::group_for(Pattern pattern) noexcept {
    for (Group& group : std::span(groups_.data(), groups_used_)) {
        if (group.pattern == pattern) return group;
    }
    for (Group& group : groups_) {
        if (group.count > 0) continue;
        groups_used_ = std::max<size_t>(groups_used_, &group - groups_.data() + 1);
        group.pattern = pattern;
        return group;
    }
    Group& last = groups_.back();
    const Pattern common = last.pattern.in_common_with(pattern);
    if (std::exchange(last.pattern, common) == common) return last;

    const auto for_each_in_last = [this](auto visit) {
        for (Operation& receive : hashed_) {
            if (receive.as_receive().group == kMostPatterns - 1) visit(receive);
        }
    };
    for_each_in_last([&](Operation& receive) { last.buckets.remove(receive); });
    for_each_in_last([&](Operation& receive) { last.add(receive); });
    return last;
}

void PostedReceives::index_for_searches() noexcept {
    while (!queue_.empty()) hash(queue_.front());
    Operation* next = nullptr;
    for (Operation* newer = hashed_.last(); newer && !by_context_.holds(*newer);
         newer = hashed_.before(*newer)) {
        next = newer;
    }
    for (; next; next = hashed_.after(*next)) {
        by_context_.add(*next);
        if (!next->peer) continue;
        by_source_.add(*next, hashed_count_,
                       [](const Operation& item) { return reinterpret_cast<uintptr_t>(item.peer); });
    }
}

void PostedReceives::redirect(const Peer& from, Peer& to) noexcept {
    if (!oldest_from(from)) return;
    // Every list is in the order of posting, which only starting over can keep.
    for (Operation& receive : hashed_) {
        remove(receive);
        if (receive.peer == &from) receive.peer = &to;
        add(receive);
    }
}

Operation* PostedReceives::oldest() const { return has_hashed() ? hashed_.first() : queue_.first(); }

Operation* PostedReceives::oldest_with(const void* context) noexcept {
    if (Operation* first = oldest(); !first || first->context == context) return first;
    index_for_searches();
    return by_context_.find(context);
}

Operation* PostedReceives::oldest_from(const Peer& source) noexcept {
    index_for_searches();
    for (Operation& receive : by_source_[reinterpret_cast<uintptr_t>(&source)]) {
        if (receive.peer == &source) return &receive;
    }
    return nullptr;
}

} // namespace ibx
