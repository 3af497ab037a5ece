#include "completion/completion_queue.h"

#include <rdma/fi_errno.h>

namespace ibx {
namespace {

constexpr size_t kMaxSlotsKept = 16384;

} // namespace

bool CompletionQueue::resize(size_t count) noexcept try {
    assert(count >= size_ && (count & (count - 1)) == 0);
    auto other = std::make_unique<Slot[]>(count);
    for (size_t position = head_; position != head_ + size_; ++position)
        other[position & (count - 1)] = slot(position);
    ring_ = std::move(other);
    mask_ = count - 1;
    return true;
} catch (const std::bad_alloc&) {
    return false;
}

bool CompletionQueue::trim() noexcept {
    return slots() > kMaxSlotsKept && size_ < kRoomKept && resize(kFirstSize);
}

void CompletionQueue::set_short(bool is_short) noexcept {
    if (std::exchange(is_short_, is_short) != is_short) short_queues_ += is_short ? 1 : -1;
}

[[gnu::noinline]] bool CompletionQueue::make_room() noexcept {
    set_short(size_ + kRoomKept > slots() && !resize(2 * slots()));
    return !is_short_;
}

inline CompletionQueue::Slot* CompletionQueue::next_slot() noexcept {
    if (wakeup) wakeup->signal();
    if (size_ > mask_) [[unlikely]] {
        ++lost_;
        return nullptr;
    }
    if (++size_ + kRoomKept > mask_) [[unlikely]]
        make_room();
    return &slot(head_ + size_ - 1);
}

inline void CompletionQueue::write(std::byte*& array, const Entry& entry) const {
    std::byte* out = std::exchange(array, array + entry_size_);
    // With a constant size, the usual format needs no call.
    if (entry_size_ == sizeof entry) {
        std::memcpy(out, &entry, sizeof entry);
    } else {
        std::memcpy(out, &entry, entry_size_);
    }
}

void CompletionQueue::push_from(const Entry& entry, fi_addr_t source, Tenancy tenancy,
                                const std::shared_ptr<const UnknownSender>* sender) noexcept {
    if (direct_count_ < direct_room_) {
        assert(size_ == 0); // or this entry would pass a queued one
        std::byte* place = static_cast<std::byte*>(direct_array_) + entry_size_ * direct_count_++;
        return write(place, entry);
    }
    Slot* place = next_slot();
    if (!place) return;
    *place = {entry, {source}, 0, Slot::More::nothing, tenancy};
    if (!sender) return;
    try {
        unknown_senders_.push_back(*sender);
        place->more = Slot::More::sender;
    } catch (const std::bad_alloc&) {
        // Its source stays unknown.
    }
}

void CompletionQueue::push_error(const Entry& entry, int code, size_t dropped,
                                 std::string_view reason) noexcept {
    direct_room_ = 0; // later entries must not pass this one
    Slot* place = next_slot();
    if (!place) return;
    *place = {entry, {.dropped = dropped}, uint16_t(code), Slot::More::nothing};
    ++errors_;
    try {
        reasons_.emplace_back(reason);
        place->more = Slot::More::reason;
    } catch (const std::bad_alloc&) {
        // The entry keeps its error code, and has no text.
    }
}

void CompletionQueue::end_tenancy(Tenancy tenancy,
                                  const std::shared_ptr<const UnknownSender>* sender) noexcept try {
    if (!sender) throw std::bad_alloc();
    former_tenants_.emplace(tenancy, *sender);
} catch (const std::bad_alloc&) {
    for (size_t position = head_; position != head_ + size_; ++position) {
        if (slot(position).tenancy == tenancy && !slot(position).error)
            slot(position).source = FI_ADDR_NOTAVAIL;
    }
}

[[gnu::noinline]] void CompletionQueue::forget_stale_source(Slot& first) noexcept try {
    const auto former = former_tenants_.find(first.tenancy);
    if (former != former_tenants_.end() && first.more == Slot::More::nothing) {
        first.source = FI_ADDR_NOTAVAIL;
        unknown_senders_.push_front(former->second);
        first.more = Slot::More::sender;
    }
    if (size_ == 1) former_tenants_.clear();
} catch (const std::bad_alloc&) {
    // Its source stays unknown.
}

// Looks up the source of the first entry. Gives false if FI_SOURCE_ERR turns the entry into an error.
[[gnu::noinline]] bool CompletionQueue::identify_sender(Slot& first) {
    assert(!unknown_senders_.empty());
    const UnknownSender& sender = *unknown_senders_.front();
    fi_addr_t index = FI_ADDR_NOTAVAIL;
    if (const std::shared_ptr<const AddressTable> table = sender.table.lock()) {
        for (const Address& name : sender.names) index = std::min(index, table->find(name));
        first.source = table->source_id(index);
    }
    if (index != FI_ADDR_NOTAVAIL || !sender.is_error) {
        unknown_senders_.pop_front();
        return true;
    }
    first.error = FI_EADDRNOTAVAIL;
    first.dropped = 0;
    ++errors_;
    return false;
}

size_t CompletionQueue::take(std::byte*& array, size_t count, fi_addr_t* sources) {
    const size_t taken = sources ? 0 : take_plain(array, count);
    if (taken == 0) return take_with_care(array, count, sources);
    array += taken * sizeof(Entry);
    return taken;
}

[[gnu::noinline]] size_t CompletionQueue::take_with_care(std::byte*& array, size_t count,
                                                         fi_addr_t* sources) {
    size_t taken = 0;
    for (; taken < count && size_ > 0; ++taken, ++head_, --size_) {
        Slot& first = slot(head_);
        if (first.error) break;
        if (!former_tenants_.empty()) [[unlikely]]
            forget_stale_source(first);
        if (first.more == Slot::More::sender && !identify_sender(first)) break;
        write(array, first.entry);
        if (sources) sources[taken] = first.source;
    }
    return taken;
}

CompletionQueue::Error CompletionQueue::take_error() {
    assert(has_error() && errors_ <= size_);
    if (errors_ == 0) {
        Error lost{.code = FI_EOVERRUN,
                   .reason = "the process ran out of memory for the entries of operations that ended"};
        lost_ = 0;
        return lost;
    }
    size_t position = head_;
    while (slot(position).error == 0) ++position;
    const Slot& failed = slot(position);
    Error error{failed.entry, failed.error, failed.dropped};
    if (failed.more == Slot::More::reason) {
        error.reason = std::move(reasons_.front());
        reasons_.pop_front();
    } else if (failed.more == Slot::More::sender) {
        error.source = unknown_senders_.front()->names.front();
        unknown_senders_.pop_front();
    }
    // Successes that are still ahead of it move back by one slot, to close the gap.
    for (; position != head_; --position) slot(position) = slot(position - 1);
    ++head_;
    --size_;
    --errors_;
    return error;
}

} // namespace ibx
