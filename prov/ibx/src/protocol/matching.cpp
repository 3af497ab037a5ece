#include "protocol/matching.h"

#include <algorithm>
#include <bit>

namespace ibx {
namespace {

constexpr int kMostUnindexedBits = 8;

Unexpected* first_match(const auto& messages, uint64_t tag, uint64_t ignore, const Peer* source) {
    for (Unexpected& message : messages) {
        if (((message.tag ^ tag) & ~ignore) == 0 && (!source || source == message.peer)) return &message;
    }
    return nullptr;
}

} // namespace

Operation* PostedReceives::find(uint64_t tag, const Peer& source) {
    if (Operation* older = find_hashed(tag, source)) return older;
    for (Operation& receive : queue_) {
        if (accepts(receive, tag, source)) return &receive;
        hash(receive);
    }
    return nullptr;
}

Operation* PostedReceives::find_hashed(uint64_t tag, const Peer& source) const {
    Operation* best = nullptr;
    for (const Pattern& pattern : patterns_) {
        if (pattern.receives == 0) continue;
        for (Operation& receive : buckets_[pattern.key(tag, &source)]) {
            if (!accepts(receive, tag, source) || !pattern.is_that_of(receive)) continue;
            if (!best || receive.sequence < best->sequence) best = &receive;
            break;
        }
    }
    return best;
}

[[gnu::noinline]] void PostedReceives::hash(Operation& receive) {
    Pattern& pattern = pattern_of(receive);
    ++pattern.receives;
    ++hashed_;
    receive.sequence = next_sequence_++;
    queue_.remove(receive);
    buckets_[pattern.key(receive.tag, receive.peer)].push_back(receive);
    if (buckets_.too_small_for(4 * hashed_)) {
        buckets_.grow([](const Operation& item) { return Pattern::of(item).key(item.tag, item.peer); });
    }
}

void PostedReceives::forget_hashed(const Operation& receive) {
    --pattern_of(receive).receives;
    --hashed_;
}

PostedReceives::Pattern& PostedReceives::pattern_of(const Operation& receive) {
    for (Pattern& pattern : patterns_) {
        if (pattern.is_that_of(receive)) return pattern;
    }
    std::erase_if(patterns_, [](const Pattern& pattern) { return pattern.receives == 0; });
    return patterns_.emplace_back(Pattern::of(receive));
}

std::vector<Operation*> PostedReceives::select(const std::function<bool(const Operation&)>& wanted) const {
    std::vector<Operation*> chosen;
    for_each([&](Operation& receive) {
        if (wanted(receive)) chosen.push_back(&receive);
    });
    std::stable_sort(chosen.begin(), chosen.end(),
                     [](auto* left, auto* right) { return left->sequence < right->sequence; });
    return chosen;
}

void UnexpectedMessages::add(Unexpected& message) {
    const auto key_of = [this](const Unexpected& item) { return item.tag & ~unindexed_bits_; };
    arrivals_.push_back(message);
    index_[key_of(message)].push_back(message);
    if (index_.too_small_for(++count_)) index_.grow(key_of);
}

void UnexpectedMessages::remove(Unexpected& message) {
    List<Unexpected>::remove(message);
    List<Unexpected, ByTag>::remove(message);
    --count_;
}

Unexpected* UnexpectedMessages::find(uint64_t tag, uint64_t ignore, const Peer* source) {
    if (ignore & ~unindexed_bits_) {
        if (std::popcount(ignore | unindexed_bits_) > kMostUnindexedBits) {
            return first_match(arrivals_, tag, ignore, source);
        }
        unindexed_bits_ |= ignore;
        for (Unexpected& message : arrivals_) {
            List<Unexpected, ByTag>::remove(message);
            index_[message.tag & ~unindexed_bits_].push_back(message);
        }
    }
    return first_match(index_[tag & ~unindexed_bits_], tag, ignore, source);
}

} // namespace ibx
