#include "session/rma/remote_keys.h"

#include <new>

namespace ibx {

RemoteKeys::Learned& RemoteKeys::entry_for(uint64_t key) {
    if (learned_.size() == kMostKeys && !learned_.contains(key)) learned_.clear();
    return learned_[key];
}

void RemoteKeys::learn(const wire::Key& terms) {
    if (!(terms.header.detail & wire::Key::kExists)) {
        learned_.erase(terms.key);
        return;
    }
    Learned& entry = entry_for(terms.key);
    entry.was_refused &= entry.terms.serial == terms.serial;
    entry.terms = terms;
}

void RemoteKeys::note_refusal(uint64_t key, uint32_t serial) noexcept {
    const auto found = learned_.find(key);
    if (found == learned_.end() || found->second.terms.serial != serial || found->second.was_refused) return;
    found->second.was_refused = true;
    found->second.served_until_asking = 0;
}

void RemoteKeys::note_told(uint64_t key) noexcept try {
    if (told_.size() == kMostKeys && !told_.contains(key)) told_.clear();
    told_.insert(key);
} catch (const std::bad_alloc&) { // as if it had been forgotten
}

bool RemoteKeys::owe_count(const wire::RmaDone& done) noexcept try {
    for (wire::RmaDone& owed : counts_) {
        if (owed.region != done.region || owed.header.detail != done.header.detail) continue;
        owed.count += done.count;
        return true;
    }
    if (counts_.size() == kMostCounts) return false;
    counts_.push_back(done);
    return true;
} catch (const std::bad_alloc&) {
    return false;
}

} // namespace ibx
