#pragma once

#include "protocol/operation.h"

namespace ibx {

// Lists that keep the order of insertion, chosen by a hash. The table doubles as it fills.
template <typename T, typename Tag = void>
class Buckets {
public:
    using Bucket = List<T, Tag>;

    Bucket& operator[](uint64_t key) const { return buckets_[key * 0x9e3779b97f4a7c15 >> shift_]; }
    std::span<Bucket> all() const { return {buckets_.get(), size_}; }
    bool too_small_for(size_t items) const { return items > size_; }

    // Each new bucket draws on one old one, so the order within it holds. Without memory, the lists
    // just get longer.
    [[gnu::noinline]] void grow(auto key_of) noexcept {
        std::unique_ptr<Bucket[]> old(new (std::nothrow) Bucket[4 * size_]);
        if (!old) return;
        buckets_.swap(old);
        shift_ -= 2;
        for (Bucket& bucket : std::span(old.get(), std::exchange(size_, 4 * size_))) {
            while (!bucket.empty()) {
                T& item = bucket.pop_front();
                (*this)[key_of(item)].push_back(item);
            }
        }
    }

private:
    size_t size_ = 64;
    unsigned shift_ = 64 - 6;
    std::unique_ptr<Bucket[]> buckets_ = std::make_unique<Bucket[]>(size_);
};

// Posted receives. Most messages match the oldest, so a receive waits in a plain queue, and is hashed
// only once a message has passed it by.
//
// MPI ignores a few tag bits in every receive, so hashing exact tags alone would not help it. Instead
// receives are hashed by what they do not ignore, and an arriving message is looked up once for each
// pattern of wildcards in use. The earliest posted wins.
class PostedReceives {
public:
    void add(Operation& receive) {
        receive.step = Step::posted;
        receive.sequence = kNotHashed;
        queue_.push_back(receive);
    }

    // Null if none matches. May throw std::bad_alloc, and loses nothing then.
    Operation* find(uint64_t tag, const Peer& source);

    // The same if the answer is the oldest receive that is not hashed; else null.
    [[gnu::always_inline]] Operation* find_at_once(uint64_t tag, const Peer& source) const {
        const bool found = !queue_.empty() && accepts(queue_.front(), tag, source) &&
                           (!has_hashed() || !find_hashed(tag, source));
        return found ? &queue_.front() : nullptr;
    }
    bool has_hashed() const { return hashed_ > 0; }

    void remove(Operation& receive) {
        List<Operation>::remove(receive);
        if (receive.sequence != kNotHashed) [[unlikely]]
            forget_hashed(receive);
    }

    // Those that `wanted` picks, in the order of posting.
    std::vector<Operation*> select(const std::function<bool(const Operation&)>& wanted) const;

    // In no order. The visitor may remove the receive that it is given.
    void for_each(auto visit) const {
        for (auto& bucket : buckets_.all()) {
            for (Operation& receive : bucket) visit(receive);
        }
        for (Operation& receive : queue_) visit(receive);
    }

private:
    static constexpr uint64_t kNotHashed = ~uint64_t{0};

    struct Pattern {
        uint64_t tag_bits;
        uint64_t source_bits; // all ones if directed
        size_t receives;

        static Pattern of(const Operation& receive) {
            return {~receive.ignore, receive.peer ? ~uint64_t{0} : 0};
        }
        bool is_that_of(const Operation& receive) const {
            return tag_bits == ~receive.ignore && (source_bits != 0) == (receive.peer != nullptr);
        }
        uint64_t key(uint64_t tag, const Peer* source) const {
            return (tag & tag_bits) + (reinterpret_cast<uintptr_t>(source) & source_bits);
        }
    };

    static bool accepts(const Operation& receive, uint64_t tag, const Peer& source) {
        return ((receive.tag ^ tag) & ~receive.ignore) == 0 && (!receive.peer || receive.peer == &source);
    }

    Operation* find_hashed(uint64_t tag, const Peer& source) const;
    void hash(Operation& receive);
    void forget_hashed(const Operation& receive);
    Pattern& pattern_of(const Operation& receive);

    List<Operation> queue_; // all posted later than any that is hashed
    size_t hashed_ = 0;
    std::vector<Pattern> patterns_;
    Buckets<Operation> buckets_;
    uint64_t next_sequence_ = 0;
};

struct ByTag;

// A message that came before its receive. Its payload, or its sender's offer, follows it in memory.
struct Unexpected : Hook<>, Hook<ByTag> {
    enum class Form : uint8_t { payload, offer, lost };

    Peer* peer;
    uint64_t tag;
    uint64_t data;
    uint64_t length;
    void* claimant;  // the context of FI_CLAIM
    uint32_t stored; // bytes that have arrived, of `room`
    uint32_t room;
    uint32_t arrival; // the domain's age in seconds
    uint8_t flags;    // of the frame
    Form form;

    std::byte* storage() { return reinterpret_cast<std::byte*>(this + 1); }
    Bytes contents() { return {storage(), stored}; }
};
static_assert(sizeof(Unexpected) <= 96,
              "with the allocator's share, a message costs its size plus 128 bytes");

// Unexpected messages in the order of arrival, with an index by tag. The index leaves out the few bits
// that receives have been ignoring; a receive with wider wildcards scans.
class UnexpectedMessages {
public:
    bool empty() const { return arrivals_.empty(); }
    const List<Unexpected>& arrivals() const { return arrivals_; }

    void add(Unexpected& message);
    void remove(Unexpected& message);
    Unexpected* find(uint64_t tag, uint64_t ignore, const Peer* source);

private:
    List<Unexpected> arrivals_;
    Buckets<Unexpected, ByTag> index_;
    uint64_t unindexed_bits_ = 0;
    size_t count_ = 0;
};

} // namespace ibx
