#include "link/rails/replay_log.h"

namespace ibx::rails {
namespace {

// One word more than the largest entry, since a block is never filled to its last byte.
size_t capacity_of(bool large) { return large ? BlockPool::kLarge + sizeof(uint64_t) : BlockPool::kSmall; }

// Blocks come and stay in sets. A set of small ones holds a window of short frames.
size_t set_size(bool large) { return large ? 1 : 3; }

} // namespace

BlockPool::~BlockPool() {
    assert(bytes_in_use_ == 0);
    for (Spares& spares : spares_) free(spares, spares.count);
}

LogBlock* BlockPool::take(bool large) noexcept {
    Spares& spares = spares_[large];
    if (!spares.first) add_spares(large);
    LogBlock* const block = spares.first;
    if (!block) return nullptr;
    spares.first = block->next;
    spares.fewest = std::min(spares.fewest, --spares.count);
    bytes_in_use_ += capacity_of(large);
    return block;
}

[[gnu::noinline]] void BlockPool::add_spares(bool large) noexcept try {
    for (Spares& spares = spares_[large]; spares.count < set_size(large); ++spares.count)
        spares.first =
            new (operator new(sizeof(LogBlock) + capacity_of(large))) LogBlock{spares.first, 0, large};
} catch (const std::bad_alloc&) { // take() makes do with what there is
}

void BlockPool::give(LogBlock* block) noexcept {
    Spares& spares = spares_[block->large];
    block->next = std::exchange(spares.first, block);
    ++spares.count;
    bytes_in_use_ -= capacity_of(block->large);
}

void BlockPool::free(Spares& spares, size_t count) noexcept {
    for (spares.count -= count; count > 0; --count)
        operator delete(std::exchange(spares.first, spares.first->next));
}

// One set of each size stays, so that a program which sends now and then never allocates.
void BlockPool::trim() noexcept {
    for (const bool large : {false, true}) {
        Spares& spares = spares_[large];
        if (spares.fewest > set_size(large)) free(spares, spares.fewest - set_size(large));
        spares.fewest = spares.count;
    }
}

void ReplayLog::free_acked(BlockPool& pool) noexcept {
    while (oldest_ && int32_t(end_of(*oldest_) - acked_) <= 0)
        pool.give(std::exchange(oldest_, oldest_->next));
    if (oldest_) return;
    newest_ = nullptr;
    tail_ = short_limit_ = nullptr;
}

bool ReplayLog::add_block(BlockPool& pool, size_t size) noexcept {
    const bool large = size > BlockPool::kSmall / 4;
    LogBlock* block = pool.take(large);
    if (!block) return false;
    block->next = nullptr;
    block->first = sent_;
    (newest_ ? newest_->next : oldest_) = block;
    newest_ = block;
    tail_ = block->data();
    short_limit_ = tail_ + capacity_of(large) - kShortRoom;
    return true;
}

} // namespace ibx::rails
