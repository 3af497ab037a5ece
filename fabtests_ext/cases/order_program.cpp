#include "cases/order_program.h"

#include <random>

namespace ibx::test::order {
namespace {

constexpr size_t kWord = sizeof(uint64_t);
constexpr size_t kMostAtomicWords = 128;

uint64_t word_at(const Bytes& bytes, size_t at) {
    uint64_t word = 0;
    std::memcpy(&word, &bytes[at], kWord);
    return word;
}

uint64_t atomic_result(const Transfer& atomic, size_t at) {
    const uint64_t old = word_at(atomic.before, at);
    const uint64_t operand = word_at(atomic.payload, at);
    switch (atomic.operation) {
        case FI_SUM:
            return old + operand;
        case FI_BXOR:
            return old ^ operand;
        case FI_CSWAP:
            return old == word_at(atomic.comparands, at) ? operand : old;
        default:
            return operand;
    }
}

// A stretch of a program keeps to a few kinds of transfer. In a mix of everything, some transfer would always
// be waiting for the target, whose progress would then hide most faults.
struct Mix {
    std::vector<Kind> kinds;
    // Each transfer's size is at most one of these.
    std::vector<size_t> sizes;
    size_t longest_burst = 0;
    size_t fence_period = 0;
    // Remote CQ data, unexpected messages and the levels that the target's software has to confirm.
    bool involves_target = false;
};

class Generator {
public:
    Generator(const Recipe& recipe, const fi_info& granted)
        : recipe_(recipe),
          contract_(granted),
          inject_size_(granted.tx_attr->inject_size),
          random_(recipe.seed) {
        program_.region_after = program_.region_before = pattern(kRegionSize, random_());
    }

    Program generate() && {
        while (transfers_.size() < recipe_.transfers) {
            choose_mix();
            for (int bursts = 0; bursts < 5; ++bursts) {
                for (size_t left = 1 + below(mix_.longest_burst); left > 0; --left) add_transfer(left > 1);
                for (size_t pauses = 1 + below(2); pauses > 0; --pauses) add_pause();
            }
        }
        add({.kind = Kind::read, .flags = FI_FENCE | FI_COMPLETION, .size = kWord});
        program_.steps.push_back({Step::await_completion, transfers_.size() - 1});
        return std::move(program_);
    }

private:
    size_t below(size_t limit) { return random_() % limit; }
    bool one_in(size_t cases) { return below(cases) == 0; }
    template <class Value>
    Value pick(std::initializer_list<Value> values) {
        return values.begin()[below(values.size())];
    }
    size_t recent() { return transfers_.size() - 1 - below(std::min<size_t>(transfers_.size(), 4)); }

    void choose_mix() {
        using enum Kind;
        mix_ = {
            .kinds = {pick({send, write}), pick({send, write, read})},
            .sizes = {16, 64, pick<size_t>({256, kKiB, 8 * kKiB}), pick<size_t>({kKiB, 40 * kKiB, kLarge})},
            .longest_burst = pick<size_t>({3, 3, 12}),
            .fence_period = pick<size_t>({2, 6, 40}),
            .involves_target = !one_in(3)};
        for (const Kind kind : {send, write, read, update, fetch, compare})
            if (one_in(mix_.involves_target ? 3 : 8)) mix_.kinds.push_back(kind);
        if (one_in(2)) lean_on_an_order();
    }

    // Two kinds that only a granted order keeps apart, in sizes at which the second could easily overtake.
    void lean_on_an_order() {
        using enum Kind;
        std::vector<std::vector<Kind>> pairs;
        for (const Kind first : {send, write, read, update, fetch}) {
            for (const Kind second : {send, write, read, update, fetch}) {
                const Transfer earlier{.kind = first, .operation = FI_SUM};
                const Transfer later{.kind = second, .operation = FI_SUM};
                if ((earlier.is_rma() || later.is_rma()) && contract_.orders_headers(earlier, later))
                    pairs.push_back({first, second});
            }
        }
        if (pairs.empty()) return;
        mix_ = {.kinds = pairs[below(pairs.size())],
                .sizes = {64, kLarge},
                .longest_burst = 4,
                .fence_period = 40,
                .involves_target = true};
    }

    void add_transfer(bool another_follows) {
        Transfer next{.kind = mix_.kinds[below(mix_.kinds.size())]};
        if (one_in(mix_.fence_period)) next.flags |= FI_FENCE;
        choose_contents(next);
        if (!next.unexpected && !place(next)) next.flags |= FI_FENCE;
        choose_call(next);
        if (next.call == Call::with_flags && another_follows && one_in(4)) next.flags |= FI_MORE;
        add(std::move(next));
    }

    void choose_contents(Transfer& next) {
        if (next.is_atomic()) {
            next.size = kWord * (1 + below(one_in(4) ? kMostAtomicWords : 4));
            next.operation = next.kind == Kind::compare ? FI_CSWAP : pick({FI_SUM, FI_BXOR, FI_ATOMIC_WRITE});
            if (next.kind == Kind::fetch && one_in(3)) next.operation = FI_ATOMIC_READ;
            return;
        }
        next.size = 1 + below(mix_.sizes[below(mix_.sizes.size())]);
        if (next.kind == Kind::send) {
            next.stream = below(kStreams);
            // Most are in one stream, so that the receives of the others do not force theirs to be posted.
            next.unexpected = mix_.involves_target && one_in(next.stream == 1 ? 2 : 8);
        }
        if (next.kind == Kind::read || transfers_.empty()) return;
        const size_t source = recent();
        if (transfers_[source].kind == Kind::read && is_complete_before(source, next) && one_in(2)) {
            next.forwards = source;
            next.size = transfers_[source].size;
        }
    }

    [[nodiscard]] bool is_complete_before(size_t earlier, const Transfer& next) const {
        return next.has(FI_FENCE) || earlier < fence_;
    }

    [[nodiscard]] bool is_definite(const Transfer& next) const {
        // A store does not go through the endpoint, so no fence holds it back.
        const bool is_store = next.kind == Kind::store;
        for (size_t i = 0; i < transfers_.size(); ++i) {
            if (known_complete_[i] || (!is_store && is_complete_before(i, next))) continue;
            if (next.conflicts_with(transfers_[i]) && !contract_.orders_data(transfers_[i], next))
                return false;
        }
        return true;
    }

    // Tries the places of recent transfers first.
    bool place(Transfer& next) {
        for (int attempt = 0; attempt < 12; ++attempt) {
            size_t offset = below(kRegionSize);
            if (attempt < 6 && !transfers_.empty()) {
                const Transfer& other = transfers_[recent()];
                const size_t shared_byte = other.offset + below(other.size);
                offset = shared_byte - std::min(shared_byte, below(next.size));
            }
            next.offset = std::min(offset, kRegionSize - next.size);
            if (next.is_atomic()) next.offset -= next.offset % kWord;
            if (is_definite(next)) return true;
        }
        return false;
    }

    void choose_call(Transfer& next) {
        const bool with_data = mix_.involves_target && !next.reads() && one_in(3);
        const bool may_inject = !next.reads() && !next.forwards && next.size <= inject_size_;
        if (!next.has(FI_FENCE) && one_in(3)) {
            next.call = may_inject && one_in(2) ? Call::inject : Call::plain;
            next.flags |= next.call == Call::inject ? FI_INJECT : FI_COMPLETION;
            if (with_data && !next.is_atomic()) next.flags |= FI_REMOTE_CQ_DATA;
            return;
        }
        next.pieces = next.is_atomic() || next.size < 8 || !one_in(3) ? 1 : 2 + below(3);
        if (!recipe_.selective || !one_in(3)) next.flags |= FI_COMPLETION;
        if (may_inject && one_in(4)) next.flags |= FI_INJECT;
        if (with_data) next.flags |= FI_REMOTE_CQ_DATA;
        if (next.kind != Kind::read) next.flags |= choose_level(next);
    }

    uint64_t choose_level(const Transfer& next) {
        const bool is_send = next.kind == Kind::send;
        if (mix_.involves_target && is_send && (next.has(FI_FENCE) ? recipe_.fenced_matches : one_in(6)))
            return FI_MATCH_COMPLETE;
        if ((mix_.involves_target || !is_send) && one_in(3)) return FI_DELIVERY_COMPLETE;
        return pick<uint64_t>({0, FI_INJECT_COMPLETE, FI_TRANSMIT_COMPLETE});
    }

    // Patterns are windows on one block of noise, so two could start alike.
    Bytes unique_bytes(size_t size) {
        const uint64_t word = random_();
        Bytes bytes = pattern(size, word);
        std::memcpy(bytes.data(), &word, std::min(size, kWord));
        return bytes;
    }

    void add(Transfer next) {
        uint8_t* const place = &program_.region_after[next.offset];
        if (next.reads() || next.is_atomic()) next.before.assign(place, place + next.size);
        if (next.forwards)
            next.payload = transfers_[*next.forwards].before;
        else if (next.kind != Kind::read)
            next.payload = unique_bytes(next.size);
        if (next.kind == Kind::compare) {
            next.comparands = next.before;
            next.comparands[below(next.size)] ^= below(2);
        }
        if (next.writes()) {
            next.after = next.payload;
            for (size_t at = 0; next.is_atomic() && at < next.size; at += kWord) {
                const uint64_t result = atomic_result(next, at);
                std::memcpy(&next.after[at], &result, kWord);
            }
            std::memcpy(place, next.after.data(), next.size);
        }
        if (next.has(FI_FENCE)) fence_ = transfers_.size();
        program_.steps.push_back({Step::post, transfers_.size()});
        known_complete_.push_back(next.kind == Kind::store);
        transfers_.push_back(std::move(next));
    }

    void add_pause() {
        const size_t index = recent();
        const size_t choice = below(8);
        if (choice < 2 && transfers_[index].has(FI_COMPLETION)) {
            program_.steps.push_back({Step::await_completion, index});
            learn(index, Sign::completion);
        } else if (choice < 5 && transfers_[index].has_target_entry()) {
            program_.steps.push_back({Step::await_target_entry, index});
            learn(index, Sign::target_entry);
        } else if (one_in(8)) {
            program_.steps.push_back({Step::post_receives, below(kStreams)});
        } else {
            program_.steps.push_back({pick({Step::poll_initiator, Step::poll_target}), 1 + below(4)});
        }
    }

    // The target overwrites what it now knows to have been read, which shows a read that is still going on.
    void learn(size_t index, Sign sign) {
        std::vector<size_t> news = contract_.implied(transfers_, index, sign);
        std::erase_if(news, [&](size_t i) { return known_complete_[i]; });
        for (const size_t i : news) known_complete_[i] = true;
        for (const size_t i : news) {
            Transfer store{.kind = Kind::store, .offset = transfers_[i].offset, .size = transfers_[i].size};
            if (transfers_[i].reads() && is_definite(store)) add(std::move(store));
        }
    }

    Recipe recipe_;
    Contract contract_;
    size_t inject_size_;
    std::mt19937_64 random_;
    Mix mix_;
    Program program_;
    Transfers& transfers_ = program_.transfers;
    size_t fence_ = 0;
    // By the steps that wait, for each transfer.
    std::vector<bool> known_complete_;
};

} // namespace

Program make_program(const Recipe& recipe, const fi_info& granted) {
    return Generator(recipe, granted).generate();
}

} // namespace ibx::test::order
