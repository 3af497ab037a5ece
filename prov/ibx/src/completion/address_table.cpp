#include "completion/address_table.h"

#include <cassert>

namespace ibx {

fi_addr_t AddressTable::insert(const Address& address, std::optional<fi_addr_t> user_id) {
    const fi_addr_t index = free_.empty() ? addresses_.size() : *free_.begin();
    by_hash_.reserve(index + 1, [this](size_t other) { return std::hash<Address>{}(addresses_[other]); });
    // Doubling could leave more bytes unused than the rest of the table takes.
    if (index == addresses_.capacity()) addresses_.reserve(index + index / 4 + 1);
    try {
        if (user_id) set_user_id(index, *user_id);
        if (free_.erase(index) == 0) addresses_.emplace_back();
    } catch (...) {
        user_ids_.erase(index);
        throw;
    }
    addresses_[index] = address;
    by_hash_.add(index, std::hash<Address>{}(address));
    return index;
}

void AddressTable::remove(fi_addr_t index) {
    assert(at(index));
    free_.insert(index);
    by_hash_.remove(index, std::hash<Address>{}(addresses_[index]));
    user_ids_.erase(index);
    addresses_[index] = {};
}

fi_addr_t AddressTable::source_id(fi_addr_t index) const {
    const auto found = user_ids_.find(index);
    return found == user_ids_.end() ? index : found->second;
}

fi_addr_t AddressTable::find(const Address& address) const {
    fi_addr_t lowest = FI_ADDR_NOTAVAIL;
    for_each_index(address, [&](fi_addr_t index) { lowest = std::min(lowest, index); });
    return lowest;
}

} // namespace ibx
