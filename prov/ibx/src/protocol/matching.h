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

// Posted receives. MPI ignores a few tag bits in every receive, so hashing exact tags alone would not
// help it. Instead receives are hashed by what they do not ignore, and an arriving message is looked
// up once for each pattern of wildcards in use. The earliest posted wins.
class PostedReceives {
public:
    struct Pattern {
        uint64_t tag_bits;
        uint64_t source_bits; // all ones if directed
        size_t receives;

        uint64_t key(uint64_t tag, const Peer* source) const {
            return (tag & tag_bits) + (reinterpret_cast<uintptr_t>(source) & source_bits);
        }
    };

    struct Match {
        Operation* receive = nullptr;
        Pattern* pattern = nullptr;
    };

    // Throws only before it has changed anything.
    [[gnu::always_inline]] void add(Operation& receive) {
        Pattern& pattern = pattern_of(receive);
        ++pattern.receives;
        receive.step = Step::posted;
        receive.sequence = next_sequence_++;
        buckets_[pattern.key(receive.tag, receive.peer)].push_back(receive);
        if (buckets_.too_small_for(4 * pattern.receives)) [[unlikely]]
            grow();
    }

    [[gnu::always_inline]] Match find(uint64_t tag, const Peer& source) {
        Match best;
        for (Pattern& pattern : patterns_) {
            if (pattern.receives == 0) continue;
            for (Operation& receive : buckets_[pattern.key(tag, &source)]) {
                if (~receive.ignore != pattern.tag_bits || ((receive.tag ^ tag) & pattern.tag_bits)) continue;
                if (receive.peer != (pattern.source_bits ? &source : nullptr)) continue;
                if (!best.receive || receive.sequence < best.receive->sequence) best = {&receive, &pattern};
                break;
            }
        }
        return best;
    }

    void remove(Match match) {
        List<Operation>::remove(*match.receive);
        --match.pattern->receives;
    }
    void remove(Operation& receive) { remove({&receive, &pattern_of(receive)}); }

    // Those that `wanted` picks, in the order of posting.
    std::vector<Operation*> select(const std::function<bool(const Operation&)>& wanted) const;

    // In no order. The visitor may remove the receive that it is given.
    void for_each(auto visit) const {
        for (auto& bucket : buckets_.all()) {
            for (Operation& receive : bucket) visit(receive);
        }
    }

private:
    static Pattern wildcards(const Operation& receive) {
        return {~receive.ignore, receive.peer ? ~uint64_t{0} : 0};
    }

    Pattern& pattern_of(const Operation& receive) {
        const Pattern wanted = wildcards(receive);
        for (Pattern& pattern : patterns_) {
            if (pattern.tag_bits == wanted.tag_bits && pattern.source_bits == wanted.source_bits)
                return pattern;
        }
        return add_pattern(receive);
    }
    Pattern& add_pattern(const Operation& receive);
    void grow();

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
