#pragma once

#include <array>
#include <cstddef>

#include "link/link.h"
#include "match/pattern.h"
#include "support/buckets.h"

namespace ibx {

// A message that came before its receive. Its payload, or its sender's RTS, follows it in memory.
struct Unexpected : Hook<> {
    // A lost message keeps its place in the order, and fails the receive that matches it.
    enum class Form : uint8_t { payload, rts, lost };

    // Its place in one index of UnexpectedMessages.
    struct Entry : Hook<> {
        Unexpected* message;
        std::unique_ptr<Entry> next; // in a further index
    };

    Peer* peer;
    uint64_t tag;
    uint64_t data;
    uint64_t length;
    uint32_t stored; // bytes that have arrived, of `room`
    uint32_t room;
    uint32_t arrival; // the worker's age in seconds
    uint8_t flags;    // of the frame
    Form form;
    Entry entry;

    bool matches(uint64_t wanted_tag, uint64_t ignore, const Peer* source) const {
        return ((tag ^ wanted_tag) & ~ignore) == 0 && (!source || source == peer);
    }
    bool is_claimed() const { return !linked(); }
    std::byte* storage() { return reinterpret_cast<std::byte*>(this + 1); }
    Bytes contents() { return {storage(), stored}; }
};
static_assert(sizeof(Unexpected) <= 96,
              "with the allocator's share, a message costs its size plus 128 bytes");

// Unexpected messages in the order of arrival. Most receives take the oldest, so a message is hashed only
// once a receive has passed it by, and then by the pattern of that receive.
class UnexpectedMessages {
public:
    bool empty() const { return arrivals_.empty(); }
    const List<Unexpected>& arrivals() const { return arrivals_; }

    void add(Unexpected& message) {
        arrivals_.push_back(message);
        ++count_;
    }
    void remove(Unexpected& message) noexcept {
        --count_;
        if (indexes_used_ > 0) remove_from_indexes(message);
        arrivals_.remove(message);
    }
    Unexpected* find(uint64_t tag, uint64_t ignore, const Peer* source) noexcept {
        if (empty() || arrivals_.front().matches(tag, ignore, source)) return arrivals_.first();
        return find_behind_oldest(tag, ignore, source);
    }
    // For when messages have been given another source.
    void forget_indexes() noexcept;

private:
    struct Index {
        void clear() noexcept {
            buckets.clear();
            newest = nullptr;
        }
        Pattern pattern;
        bool searched = false;        // a pattern that comes only once is not worth hashing for
        Unexpected* newest = nullptr; // it holds all messages up to this one
        Buckets<Unexpected::Entry> buckets;
    };

    void remove_from_indexes(Unexpected& message) noexcept;
    Unexpected* find_behind_oldest(uint64_t tag, uint64_t ignore, const Peer* source) noexcept;
    Index& index_for(Pattern pattern) noexcept;
    bool enter(Index& index, Unexpected& message) const noexcept;

    List<Unexpected> arrivals_;
    size_t count_ = 0;
    size_t indexes_used_ = 0;
    std::array<Index, kMostPatterns> indexes_;
};

} // namespace ibx
