#pragma once

#include <algorithm>
#include <cassert>
#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

// A free list of objects, which an index and a generation can name safely after reuse.
namespace ibx {

// The part of an object that its Pool uses.
struct Pooled {
    Pooled* next_free;
    uint32_t index;
    uint32_t generation = 0; // changes each time the object is given back
};

// Recycles objects without destroying them, so they keep their addresses and their capacity.
template <typename T>
class Pool {
public:
    bool has_spare() const { return free_; }

    // After this, one take() cannot fail.
    void reserve() {
        if (!free_) [[unlikely]]
            grow();
    }

    T& take() {
        reserve();
        Pooled* item = free_;
        assert(find(item->index, item->generation) == item);
        free_ = item->next_free;
        return static_cast<T&>(*item);
    }

    void give_back(T& item) {
        assert(free_ != &item && "given back twice");
        ++item.generation;
        item.next_free = free_;
        free_ = &item;
    }

    T* find(uint32_t index, uint32_t generation) const {
        if (index / kChunk >= chunks_.size() || !chunks_[index / kChunk].items) return nullptr;
        T& item = chunks_[index / kChunk].items[index % kChunk];
        return item.generation == generation ? &item : nullptr;
    }

    // For calling now and then. Frees what a burst has left unused, and says whether there was any.
    bool trim() noexcept {
        if (std::exchange(grew_, false) || chunks_.size() <= kChunksKept) return false;
        if (trims_to_skip_ > 0) {
            --trims_to_skip_;
            return false;
        }
        for (Chunk& chunk : chunks_) chunk.free = 0;
        for (const Pooled* item = free_; item; item = item->next_free) ++chunks_[item->index / kChunk].free;
        const auto is_unused = [this](size_t chunk) {
            return chunk >= kChunksKept && chunks_[chunk].free == kChunk;
        };

        size_t kept = 0;
        for (Pooled** link = &free_; *link;) {
            if (is_unused((*link)->index / kChunk)) {
                // A later chunk in the same place must not answer to this one's old generations.
                first_generation_ = std::max(first_generation_, (*link)->generation);
                *link = (*link)->next_free;
            } else {
                link = &(*link)->next_free;
                ++kept;
            }
        }
        trims_to_skip_ = kept / kWalkPerTrim;

        bool freed = false;
        for (size_t chunk = chunks_.size(); chunk-- > 0;) {
            if (!is_unused(chunk)) continue;
            chunks_[chunk].items.reset();
            first_vacant_ = std::min(first_vacant_, chunk);
            freed = true;
        }
        while (!chunks_.back().items) chunks_.pop_back();
        return freed;
    }

private:
    static constexpr uint32_t kChunk = 32;
    static constexpr size_t kChunksKept = 128;
    static constexpr size_t kWalkPerTrim = 16384; // free objects that are stuck among used ones

    struct Chunk {
        std::unique_ptr<T[]> items; // null once trimmed
        uint32_t free = 0;
    };

    [[gnu::noinline]] void grow() {
        auto items = std::make_unique<T[]>(kChunk);
        while (first_vacant_ < chunks_.size() && chunks_[first_vacant_].items) ++first_vacant_;
        if (first_vacant_ == chunks_.size()) chunks_.emplace_back();
        for (uint32_t i = kChunk; i-- > 0;) {
            items[i].index = first_vacant_ * kChunk + i;
            items[i].generation = first_generation_;
            give_back(items[i]);
        }
        chunks_[first_vacant_].items = std::move(items);
        grew_ = true;
    }

    Pooled* free_ = nullptr;
    std::vector<Chunk> chunks_;
    size_t first_vacant_ = 0; // no chunk before this one is trimmed
    size_t trims_to_skip_ = 0;
    uint32_t first_generation_ = 0;
    bool grew_ = false;
};

} // namespace ibx
