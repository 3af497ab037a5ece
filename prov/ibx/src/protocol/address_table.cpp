#include "protocol/address_table.h"

namespace ibx {

fi_addr_t AddressTable::insert(const Address& address) {
    const fi_addr_t index = free_.empty() ? addresses_.size() : *free_.begin();
    const auto entry = by_hash_.emplace(std::hash<Address>{}(address), index);
    try {
        if (free_.erase(index) == 0) addresses_.emplace_back();
    } catch (...) {
        by_hash_.erase(entry);
        throw;
    }
    addresses_[index] = address;
    return index;
}

void AddressTable::remove(fi_addr_t index) {
    free_.insert(index);
    auto entry = by_hash_.equal_range(std::hash<Address>{}(addresses_[index])).first;
    while (entry->second != index) ++entry;
    by_hash_.erase(entry);
    addresses_[index] = {};
}

fi_addr_t AddressTable::find(const Address& address) const {
    fi_addr_t lowest = FI_ADDR_NOTAVAIL;
    for (auto [entry, end] = by_hash_.equal_range(std::hash<Address>{}(address)); entry != end; ++entry) {
        if (addresses_[entry->second] == address) lowest = std::min<fi_addr_t>(lowest, entry->second);
    }
    return lowest;
}

} // namespace ibx
