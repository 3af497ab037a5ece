#include "completion/address_table.h"

#include <cassert>

namespace ibx {

fi_addr_t AddressTable::insert(const Address& address, std::optional<fi_addr_t> user_id) {
    const fi_addr_t index = free_.empty() ? addresses_.size() : *free_.begin();
    const auto entry = by_hash_.emplace(std::hash<Address>{}(address), index);
    try {
        if (user_id) set_user_id(index, *user_id);
        if (free_.erase(index) == 0) addresses_.emplace_back();
    } catch (...) {
        user_ids_.erase(index);
        by_hash_.erase(entry);
        throw;
    }
    addresses_[index] = address;
    return index;
}

void AddressTable::remove(fi_addr_t index) {
    assert(at(index));
    free_.insert(index);
    auto entry = by_hash_.equal_range(std::hash<Address>{}(addresses_[index])).first;
    while (entry->second != index) ++entry;
    by_hash_.erase(entry);
    user_ids_.erase(index);
    addresses_[index] = {};
}

fi_addr_t AddressTable::source_id(fi_addr_t index) const {
    const auto found = user_ids_.find(index);
    return found == user_ids_.end() ? index : found->second;
}

fi_addr_t AddressTable::find(const Address& address) const {
    fi_addr_t lowest = FI_ADDR_NOTAVAIL;
    for (auto [entry, end] = by_hash_.equal_range(std::hash<Address>{}(address)); entry != end; ++entry) {
        if (addresses_[entry->second] == address) lowest = std::min<fi_addr_t>(lowest, entry->second);
    }
    return lowest;
}

} // namespace ibx
