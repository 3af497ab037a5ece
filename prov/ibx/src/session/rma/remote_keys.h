#pragma once

#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "wire/format.h"

// What one connection knows of learned keys: the peer's that this side has learned, its own that it has
// told, and the one-sided operations that the peer has yet to count. All three are bounded.
namespace ibx {

class RemoteKeys {
public:
    static constexpr size_t kMostKeys = 1024;
    static constexpr size_t kMostCounts = 64;
    // What the peer could not lend before, it may have room for later.
    static constexpr uint32_t kServedBetweenAsking = 1024;

    struct Learned {
        bool has(uint16_t bit) const { return terms.header.detail & bit; }
        bool covers(const Target& target) const {
            return target.address >= terms.base && target.length <= terms.size &&
                   target.address - terms.base <= terms.size - target.length;
        }

        wire::Key terms{};
        uint32_t served_until_asking = 0;
        bool was_refused = false; // by the adapter, so these very terms are not tried again
    };

    const Learned* find(uint64_t key) const {
        const auto found = learned_.find(key);
        return found == learned_.end() ? nullptr : &found->second;
    }
    // These two may forget another key, and throw bad_alloc.
    Learned& entry_for(uint64_t key);
    void learn(const wire::Key& terms);
    void note_refusal(uint64_t key, uint32_t serial) noexcept;
    void forget_learned() noexcept { learned_.clear(); }

    // Telling a peer that a key has changed only spares it a refusal, so some may be forgotten.
    void note_told(uint64_t key) noexcept;
    bool forget_told(uint64_t key) noexcept { return told_.erase(key) > 0; }

    // Adds to a frame that is owed for the same region. False if there is no room for another.
    bool owe_count(const wire::RmaDone& done) noexcept;
    bool owes_counts() const { return !counts_.empty(); }
    // Gives them to `send` until that is false, and says whether all have gone.
    bool send_counts(auto send) {
        while (owes_counts()) {
            wire::RmaDone part = counts_.back();
            part.count = std::min(part.count, wire::RmaDone::kMostCounted);
            if (!send(part)) return false;
            counts_.back().count -= part.count;
            if (counts_.back().count == 0) counts_.pop_back();
        }
        return true;
    }

private:
    std::unordered_map<uint64_t, Learned> learned_;
    std::unordered_set<uint64_t> told_;
    std::vector<wire::RmaDone> counts_;
};

} // namespace ibx
