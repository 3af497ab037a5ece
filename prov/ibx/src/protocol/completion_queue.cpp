#include "protocol/completion_queue.h"

#include <rdma/fi_errno.h>

namespace ibx {

bool CompletionQueue::grow() noexcept try {
    std::vector<Slot> larger(2 * ring_.size());
    for (size_t position = head_; position != head_ + size_; ++position) {
        larger[position & (larger.size() - 1)] = slot(position);
    }
    ring_ = std::move(larger);
    mask_ = ring_.size() - 1;
    return true;
} catch (const std::bad_alloc&) {
    ++lost_;
    return false;
}

inline void CompletionQueue::write(std::byte*& array, const Entry& entry) const {
    std::byte* out = std::exchange(array, array + entry_size_);
    // With a constant size, the usual format needs no call.
    entry_size_ == sizeof entry ? std::memcpy(out, &entry, sizeof entry)
                                : std::memcpy(out, &entry, entry_size_);
}

void CompletionQueue::push_slowly(const Entry& entry, fi_addr_t source) noexcept {
    if (direct_count_ < direct_room_) {
        std::byte* place = static_cast<std::byte*>(direct_array_) + entry_size_ * direct_count_++;
        write(place, entry);
    } else {
        next_slot() = {entry, source};
    }
}

void CompletionQueue::push_error(const Entry& entry, int code, size_t dropped,
                                 std::string_view reason) noexcept {
    direct_room_ = 0; // later entries must not pass this one
    Slot& place = next_slot();
    if (&place == &discarded_) return;
    place.entry.flags = kFailed;
    try {
        errors_.push_back({entry, code, dropped, std::string(reason)});
    } catch (const std::bad_alloc&) {
        --size_;
        ++lost_;
    }
}

size_t CompletionQueue::take(std::byte*& array, size_t count, fi_addr_t* sources) {
    size_t taken = 0;
    for (; taken < count && size_ > 0 && slot(head_).entry.flags != kFailed; ++taken, ++head_, --size_) {
        write(array, slot(head_).entry);
        if (sources) sources[taken] = slot(head_).source;
    }
    return taken;
}

CompletionQueue::Error CompletionQueue::take_error() {
    if (errors_.empty()) {
        Error lost{.code = FI_EOVERRUN,
                   .reason = "a completion was lost because the process ran out of memory"};
        lost_ = 0;
        return lost;
    }
    Error error = std::move(errors_.front());
    errors_.pop_front();
    // Successes that are still ahead of it close up over its place.
    size_t position = head_;
    while (slot(position).entry.flags != kFailed) ++position;
    for (; position != head_; --position) ring_[position & mask_] = slot(position - 1);
    ++head_;
    --size_;
    return error;
}

} // namespace ibx
