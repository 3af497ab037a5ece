#pragma once

#include <array>

#include "completion/context_index.h"
#include "match/pattern.h"

namespace ibx {

// Most messages match the oldest receive, so a receive waits in a plain queue. It is hashed only once a
// message has passed it by, or a search needs that. An arriving message is then looked up once for each
// pattern in use, and the earliest posted wins.
class PostedReceives {
public:
    void add(Operation& receive) {
        receive.step = Step::posted;
        receive.as_receive().sequence = kNotHashed;
        queue_.push_back(receive);
    }

    // Null if none matches.
    Operation* find(uint64_t tag, const Peer& source) noexcept;

    // The same if the answer is the oldest receive that is not hashed; else null.
    [[gnu::always_inline]] Operation* find_at_once(uint64_t tag, const Peer& source) const {
        const bool found = !queue_.empty() && accepts(queue_.front(), tag, source) &&
                           (!has_hashed() || !find_hashed(tag, source));
        return found ? &queue_.front() : nullptr;
    }

    // Whether none matches, if that can be told without hashing a receive.
    bool surely_has_none(uint64_t tag, const Peer& source) const {
        return queue_.empty() && (!has_hashed() || !find_hashed(tag, source));
    }

    bool has_hashed() const { return hashed_count_ > 0; }

    // What find_at_once() gave is known not to be hashed.
    void remove(Operation& receive, bool may_be_hashed = true) {
        List<Operation>::remove(receive);
        if (may_be_hashed && receive.as_receive().sequence != kNotHashed) [[unlikely]]
            forget_hashed(receive);
    }

    // Each gives the oldest such receive, or null.
    Operation* oldest() const;
    Operation* oldest_with(const void* context) noexcept;
    Operation* oldest_from(const Peer& source) noexcept;

    // The receives that were directed at one peer now are at another, each in its old place in the order.
    void redirect(const Peer& from, Peer& to) noexcept;

    // In the order of posting. The visitor may remove the receive that it is given.
    void for_each(auto visit) const {
        for (Operation& receive : hashed_) visit(receive);
        for (Operation& receive : queue_) visit(receive);
    }

private:
    static constexpr uint64_t kNotHashed = ~uint64_t{0};

    struct Group {
        void add(Operation& receive) noexcept;

        Pattern pattern;
        size_t count = 0;
        Buckets<Operation> buckets;
    };

    static bool accepts(const Operation& receive, uint64_t tag, const Peer& source) {
        return ((receive.tag() ^ tag) & ~receive.as_receive().ignore) == 0 &&
               (!receive.peer || receive.peer == &source);
    }

    Operation* find_hashed(uint64_t tag, const Peer& source) const;
    void hash(Operation& receive) noexcept;
    void forget_hashed(Operation& receive) noexcept;
    Group& group_for(Pattern pattern) noexcept;
    void index_for_searches() noexcept;

    List<Operation> queue_; // all posted later than any that is hashed
    size_t hashed_count_ = 0;
    size_t groups_used_ = 0;
    uint64_t next_sequence_ = 0;
    List<Operation, InOrder> hashed_;
    std::array<Group, kMostPatterns> groups_;
    // These two hold the hashed receives up to the newest that a search has seen.
    ContextIndex by_context_;
    Buckets<Operation, BySource> by_source_;
};

} // namespace ibx
