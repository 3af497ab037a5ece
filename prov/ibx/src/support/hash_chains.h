#pragma once

#include <bit>
#include <cstdint>
#include <utility>
#include <vector>

namespace ibx {

// A hash index over an array that its owner keeps. It holds only positions, so an item costs it 8 to 16 bytes
// and no allocation of its own.
class HashChains {
public:
    using Position = uint32_t;
    static constexpr Position kEnd = UINT32_MAX;

    // Makes room for positions below `count`. If it throws, nothing has changed.
    void reserve(size_t count, auto hash_at) {
        if (count <= next_.size()) return;
        HashChains larger;
        larger.heads_.assign(std::bit_ceil(count), kEnd);
        larger.next_.resize(larger.heads_.size());
        for (const Position head : heads_) {
            for (Position at = head; at != kEnd; at = next_[at]) larger.add(at, hash_at(at));
        }
        *this = std::move(larger);
    }

    void add(Position position, size_t hash) noexcept {
        next_[position] = std::exchange(heads_[hash & (heads_.size() - 1)], position);
    }
    void remove(Position position, size_t hash) noexcept {
        Position* link = &heads_[hash & (heads_.size() - 1)];
        while (*link != position) link = &next_[*link];
        *link = next_[position];
    }

    // A chain may hold items with other hashes too.
    Position first(size_t hash) const { return heads_.empty() ? kEnd : heads_[hash & (heads_.size() - 1)]; }
    Position after(Position position) const { return next_[position]; }

private:
    std::vector<Position> heads_;
    std::vector<Position> next_;
};

} // namespace ibx
