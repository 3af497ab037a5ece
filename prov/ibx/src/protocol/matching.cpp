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

PostedReceives::Pattern& PostedReceives::add_pattern(const Operation& receive) {
    std::erase_if(patterns_, [](const Pattern& pattern) { return pattern.receives == 0; });
    return patterns_.emplace_back(wildcards(receive));
}

void PostedReceives::grow() {
    buckets_.grow([](const Operation& receive) { return wildcards(receive).key(receive.tag, receive.peer); });
}

std::vector<Operation*> PostedReceives::select(const std::function<bool(const Operation&)>& wanted) const {
    std::vector<Operation*> chosen;
    for_each([&](Operation& receive) {
        if (wanted(receive)) chosen.push_back(&receive);
    });
    std::sort(chosen.begin(), chosen.end(),
              [](auto* left, auto* right) { return left->sequence < right->sequence; });
    return chosen;
}

void UnexpectedMessages::add(Unexpected& message) {
    const auto key_of = [this](const Unexpected& item) { return item.tag & ~unindexed_bits_; };
    arrivals_.push_back(message);
    index_[key_of(message)].push_back(message);
    if (index_.too_small_for(++count_ / 4)) index_.grow(key_of);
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
