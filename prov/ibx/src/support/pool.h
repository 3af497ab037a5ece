#pragma once

#include <cstdint>
#include <memory>
#include <vector>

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
        free_ = item->next_free;
        return static_cast<T&>(*item);
    }

    void give_back(T& item) {
        ++item.generation;
        item.next_free = free_;
        free_ = &item;
    }

    T* find(uint32_t index, uint32_t generation) const {
        if (index / kChunk >= chunks_.size()) return nullptr;
        T& item = chunks_[index / kChunk][index % kChunk];
        return item.generation == generation ? &item : nullptr;
    }

private:
    static constexpr uint32_t kChunk = 32;

    [[gnu::noinline]] void grow() {
        chunks_.push_back(std::make_unique<T[]>(kChunk));
        for (uint32_t i = kChunk; i-- > 0;) {
            T& item = chunks_.back()[i];
            item.index = (chunks_.size() - 1) * kChunk + i;
            give_back(item);
        }
    }

    Pooled* free_ = nullptr;
    std::vector<std::unique_ptr<T[]>> chunks_;
};

} // namespace ibx
