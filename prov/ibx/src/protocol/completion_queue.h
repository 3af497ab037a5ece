#pragma once

#include <rdma/fi_eq.h>

#include <cstring>
#include <deque>
#include <optional>
#include <string>
#include <vector>

#include "protocol/wakeup.h"

namespace ibx {

// Holds completions in order, and grows rather than lose one. While the application is reading, they
// go straight into its array.
class CompletionQueue {
public:
    using Entry = fi_cq_tagged_entry; // every other format is a prefix of this one

    struct Error {
        Entry entry;
        int code;
        size_t dropped; // bytes that a truncation cut off
        std::string reason;
    };

    explicit CompletionQueue(size_t entry_size) : entry_size_(entry_size) {}

    bool takes_directly() const { return direct_count_ < direct_room_ && entry_size_ == sizeof(Entry); }
    void push_directly(const Entry& entry) { static_cast<Entry*>(direct_array_)[direct_count_++] = entry; }

    [[gnu::always_inline]] void push(const Entry& entry, fi_addr_t source = FI_ADDR_NOTAVAIL) noexcept {
        if (takes_directly()) [[likely]] {
            push_directly(entry);
        } else {
            // A copy, so that the other branch can keep the entry in registers.
            push_slowly({entry.op_context, entry.flags, entry.len, entry.buf, entry.data, entry.tag}, source);
        }
    }

    void push_error(const Entry& entry, int code, size_t dropped, std::string_view reason) noexcept;

    bool empty() const { return (size_ | lost_) == 0; }
    bool has_entries() const { return size_ > 0; }
    size_t size() const { return size_; }
    bool error_is_next() const { return has_entries() ? slot(head_).entry.flags == kFailed : lost_ > 0; }
    bool has_error() const { return lost_ > 0 || !errors_.empty(); }

    // For an empty queue: what `progress` completes goes straight into the array, up to `count` entries
    // or the first error. Returns how many.
    [[gnu::always_inline]] size_t collect(void* array, size_t count, auto progress) {
        direct_array_ = array;
        direct_room_ = count;
        progress();
        direct_room_ = 0;
        if (direct_count_ == 0) return 0; // an empty poll saves the store
        return std::exchange(direct_count_, 0);
    }

    // Hands out up to `count` entries, stopping at an error. Returns how many, and moves `array` on.
    size_t take(std::byte*& array, size_t count, fi_addr_t* sources);
    Error take_error(); // the oldest, when has_error()

    std::optional<Wakeup> wakeup;

private:
    struct Slot {
        Entry entry;
        fi_addr_t source;
    };
    static constexpr uint64_t kFailed = ~uint64_t{0}; // in place of flags: see errors_

    void push_slowly(const Entry& entry, fi_addr_t source) noexcept;
    void write(std::byte*& array, const Entry& entry) const;

    const Slot& slot(size_t position) const { return ring_[position & mask_]; }
    Slot& next_slot() noexcept {
        if (wakeup) wakeup->ring();
        if (size() > mask_ && !grow()) [[unlikely]]
            return discarded_;
        return ring_[(head_ + size_++) & mask_];
    }
    bool grow() noexcept;

    const size_t entry_size_;
    size_t direct_room_ = 0;
    size_t direct_count_ = 0;
    void* direct_array_ = nullptr;
    size_t head_ = 0;
    size_t size_ = 0;
    size_t lost_ = 0; // entries that found no memory
    size_t mask_ = 63;
    std::vector<Slot> ring_{mask_ + 1};
    std::deque<Error> errors_;
    Slot discarded_;
};

} // namespace ibx
