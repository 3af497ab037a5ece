#include "match/unexpected_messages.h"

namespace ibx {

void UnexpectedMessages::remove_from_indexes(Unexpected& message) noexcept {
    message.entry.unlink();
    message.entry.next.reset();
    for (Index& index : std::span(indexes_.data(), indexes_used_)) {
        if (index.newest == &message) index.newest = arrivals_.before(message);
        if (count_ == 0) index.buckets.shrink();
    }
    if (count_ == 0) indexes_used_ = 0;
}

Unexpected* UnexpectedMessages::find_behind_oldest(uint64_t tag, uint64_t ignore,
                                                   const Peer* source) noexcept {
    const auto matches = [&](const Unexpected& message) { return message.matches(tag, ignore, source); };
    Index& index = index_for({ignore, source});
    for (const Unexpected::Entry& entry : index.buckets[index.pattern.key(tag, source)]) {
        if (matches(*entry.message)) return entry.message;
    }
    Unexpected* message = index.newest ? arrivals_.after(*index.newest) : arrivals_.first();
    for (bool hashes = std::exchange(index.searched, true); message && !matches(*message);
         message = arrivals_.after(*message)) {
        hashes = hashes && enter(index, *message);
    }
    return message;
}

void UnexpectedMessages::forget_indexes() noexcept {
    for (Index& index : std::span(indexes_.data(), std::exchange(indexes_used_, 0))) index.clear();
}

UnexpectedMessages::Index& UnexpectedMessages::index_for(Pattern pattern) noexcept {
    for (Index& index : std::span(indexes_.data(), indexes_used_)) {
        if (index.pattern == pattern) return index;
    }
    if (indexes_used_ < kMostPatterns) {
        indexes_[indexes_used_].pattern = pattern;
        indexes_[indexes_used_].searched = false;
        return indexes_[indexes_used_++];
    }
    Index& last = indexes_.back();
    if (const Pattern common = last.pattern.in_common_with(pattern); common != last.pattern) {
        last.clear();
        last.pattern = common;
    }
    return last;
}

inline bool UnexpectedMessages::enter(Index& index, Unexpected& message) const noexcept {
    Unexpected::Entry* entry = &message.entry;
    for (; entry->linked(); entry = entry->next.get()) {
        if (!entry->next) entry->next.reset(new (std::nothrow) Unexpected::Entry);
        if (!entry->next) return false;
    }
    entry->message = index.newest = &message;
    index.buckets.add(*entry, count_, [&](const Unexpected::Entry& item) {
        return index.pattern.key(item.message->tag, item.message->peer);
    });
    return true;
}

} // namespace ibx
