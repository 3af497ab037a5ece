#pragma once

#include <cstdint>
#include <memory>
#include <new>
#include <span>
#include <utility>

#include "support/handles.h"
#include "support/list.h"

// A hash table whose links lie in its items, for matching on paths that must not fail.
namespace ibx {

// An intrusive hash table. Items with one key keep the order of insertion. It never fails: without memory
// to grow, its lists just get longer.
template <typename T, typename Tag = void>
class Buckets {
public:
    struct Bucket : List<T, Tag> {
        static void* operator new[](size_t size, const std::nothrow_t& tag) noexcept {
            return ::operator new[](size, tag);
        }
        static void operator delete[](void* block, size_t size) { free_array(block, size); }
    };

    // It may hold items with other keys too.
    const Bucket& operator[](uint64_t key) const { return bucket(key); }

    // `key_of` gives any item's key. `count` is about how many items there are, which the caller knows.
    void add(T& item, size_t count, auto key_of) noexcept {
        if (count > size_) grow(key_of);
        bucket(key_of(item)).push_back(item);
    }
    static void remove(T& item) { Bucket::remove(item); }

    void clear() noexcept {
        for (Bucket& each : std::span(buckets_, size_)) {
            while (!each.empty()) each.pop_front();
        }
    }

    // For a table with no items. A small one is kept for the next.
    void shrink() noexcept {
        if (size_ <= kSizeKept) return;
        larger_.reset();
        buckets_ = &first_;
        size_ = 1;
        shift_ = 63;
    }

private:
    static constexpr size_t kSizeKept = 4096;

    Bucket& bucket(uint64_t key) const { return buckets_[key * 0x9e3779b97f4a7c15 >> 1 >> shift_]; }

    // Each new bucket draws on one old one, so the order within it holds.
    [[gnu::noinline]] void grow(auto key_of) noexcept {
        std::unique_ptr<Bucket[]> table(new (std::nothrow) Bucket[4 * size_]);
        if (!table) return;
        const std::span old(std::exchange(buckets_, table.get()), std::exchange(size_, 4 * size_));
        shift_ -= 2;
        for (Bucket& each : old) {
            while (!each.empty()) {
                T& item = each.pop_front();
                bucket(key_of(item)).push_back(item);
            }
        }
        larger_ = std::move(table);
    }

    Bucket first_;
    std::unique_ptr<Bucket[]> larger_;
    Bucket* buckets_ = &first_;
    size_t size_ = 1;
    unsigned shift_ = 63;
};

} // namespace ibx
