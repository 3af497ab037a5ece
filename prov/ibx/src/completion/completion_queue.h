#pragma once

#include <rdma/fi_eq.h>

#include <atomic>
#include <cassert>
#include <cstring>
#include <deque>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "completion/address_table.h"
#include "completion/wakeup.h"

namespace ibx {

// A sender that is not in the address vector, or has no user ID there yet. It is looked up when its
// completion is read, since the application may have inserted it by then.
struct UnknownSender {
    std::weak_ptr<const AddressTable> table;
    std::vector<Address> names; // the sender's own name, and then its aliases
    bool is_error;              // FI_SOURCE_ERR
};

// Stands for one peer at one index of an address vector. It is unique within a domain, and 0 is nobody.
enum class Tenancy : uint32_t {};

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
        std::optional<Address> source; // with FI_EADDRNOTAVAIL
    };

    explicit CompletionQueue(size_t entry_size) : entry_size_(entry_size) {}

    CompletionQueue(const CompletionQueue&) = delete;
    ~CompletionQueue() { set_short(false); }

    // A queue grows ahead of need, to keep room for this many entries. Code that can still refuse work checks
    // for room before it ends operations: first with all_have_room(), which costs one load and is nearly
    // always true, and only then with make_room().
    static constexpr size_t kRoomKept = 64;
    static bool all_have_room() { return short_queues_.load(std::memory_order_relaxed) == 0; }
    bool make_room() noexcept;
    // Called periodically. Shrinks a ring that a burst has made large, and says whether it did.
    bool trim() noexcept;

    bool takes_directly() const { return direct_count_ < direct_room_ && entry_size_ == sizeof(Entry); }
    [[gnu::always_inline]] void push_directly(const Entry& entry) {
        assert(takes_directly());
        static_cast<Entry*>(direct_array_)[direct_count_++] = entry;
    }

    [[gnu::always_inline]] void push(const Entry& entry) noexcept {
        if (takes_directly()) [[likely]] {
            push_directly(entry);
        } else if (!queue_at_once(entry, FI_ADDR_NOTAVAIL, {})) {
            // A copy, so that the other branch can keep the entry in registers.
            push_from({entry.op_context, entry.flags, entry.len, entry.buf, entry.data, entry.tag},
                      FI_ADDR_NOTAVAIL);
        }
    }
    void push_from(const Entry& entry, fi_addr_t source, Tenancy tenancy = {},
                   const std::shared_ptr<const UnknownSender>* sender = nullptr) noexcept;
    // The same for a known sender, if nobody is reading or may be asleep, and the queue need not grow.
    [[gnu::always_inline]] bool queue_at_once(const Entry& entry, fi_addr_t source,
                                              Tenancy tenancy) noexcept {
        if (direct_room_ > 0 || wakeup || size_ + kRoomKept >= mask_) return false;
        slot(head_ + size_++) = {entry, {source}, 0, Slot::More::nothing, tenancy};
        return true;
    }
    // The sender's index may go to another, so its unread entries are looked up anew.
    void end_tenancy(Tenancy tenancy, const std::shared_ptr<const UnknownSender>* sender) noexcept;
    void push_error(const Entry& entry, int code, size_t dropped, std::string_view reason) noexcept;

    bool empty() const { return (size_ | lost_) == 0; }
    bool has_entries() const { return size_ > 0; }
    size_t size() const { return size_; }
    bool error_is_next() const { return has_entries() ? slot(head_).error != 0 : lost_ > 0; }
    bool has_error() const { return (lost_ | errors_) != 0; }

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

    // take(), if the entries are all successes of the usual format with nothing to look up. Otherwise 0.
    [[gnu::always_inline]] size_t take_plain(void* array, size_t count) {
        if (errors_ > 0 || !unknown_senders_.empty() || !former_tenants_.empty() ||
            entry_size_ != sizeof(Entry))
            return 0;
        const size_t taken = std::min(count, size_);
        for (size_t i = 0; i < taken; ++i)
            std::memcpy(static_cast<std::byte*>(array) + i * sizeof(Entry), &slot(head_ + i).entry,
                        sizeof(Entry));
        head_ += taken;
        size_ -= taken;
        return taken;
    }
    // Hands out up to `count` entries, stopping at an error. Returns how many, and moves `array` on.
    size_t take(std::byte*& array, size_t count, fi_addr_t* sources);
    Error take_error(); // the oldest, when has_error()

    std::optional<Wakeup> wakeup;

private:
    static constexpr size_t kFirstSize = 2 * kRoomKept;
    static inline std::atomic<size_t> short_queues_ = 0; // the process's queues that could not grow

    // One queued entry. `more` names the deque that holds the rest of it, if there was memory for that.
    struct Slot {
        static void* operator new[](size_t size) { return ::operator new[](size); }
        static void operator delete[](void* block, size_t size) { free_array(block, size); }

        Entry entry;
        union {
            fi_addr_t source;
            size_t dropped; // of an error
        };
        uint16_t error;
        enum class More : uint8_t { nothing, reason, sender } more;
        Tenancy tenancy;
    };

    size_t take_with_care(std::byte*& array, size_t count, fi_addr_t* sources);
    void write(std::byte*& array, const Entry& entry) const;
    const Slot& slot(size_t position) const { return ring_[position & mask_]; }
    Slot& slot(size_t position) { return ring_[position & mask_]; }
    size_t slots() const { return mask_ + 1; }
    Slot* next_slot() noexcept;
    void forget_stale_source(Slot& first) noexcept;
    bool identify_sender(Slot& first);
    void set_short(bool is_short) noexcept;
    bool resize(size_t count) noexcept;

    const size_t entry_size_;
    size_t direct_room_ = 0;
    size_t direct_count_ = 0;
    void* direct_array_ = nullptr;
    size_t head_ = 0;
    size_t size_ = 0;
    size_t lost_ = 0; // entries that found no memory
    size_t errors_ = 0;
    bool is_short_ = false;
    size_t mask_ = kFirstSize - 1;
    std::unique_ptr<Slot[]> ring_ = std::make_unique<Slot[]>(kFirstSize);
    std::deque<std::string> reasons_;
    std::deque<std::shared_ptr<const UnknownSender>> unknown_senders_;
    std::map<Tenancy, std::shared_ptr<const UnknownSender>> former_tenants_; // until the queue runs empty
};

} // namespace ibx
