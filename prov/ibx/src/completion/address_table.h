#pragma once

#include <rdma/fabric.h>

#include <memory>
#include <set>
#include <unordered_map>
#include <vector>

#include "support/hash_chains.h"
#include "support/net/address.h"

namespace ibx {

// An address vector's contents. Maps and tables are both served by index, lowest free first.
class AddressTable : public std::enable_shared_from_this<AddressTable> {
public:
    // Completions name the address by its user ID, if it has one.
    fi_addr_t insert(const Address& address, std::optional<fi_addr_t> user_id = {});
    void remove(fi_addr_t index);

    const Address* at(fi_addr_t index) const {
        return index < addresses_.size() && addresses_[index].valid() ? &addresses_[index] : nullptr;
    }
    fi_addr_t end() const { return addresses_.size(); } // no index is this high
    fi_addr_t find(const Address& address) const;       // the lowest index, or FI_ADDR_NOTAVAIL
    // Every index at which the address stands.
    void for_each_index(const Address& address, auto visit) const {
        for (auto index = by_hash_.first(std::hash<Address>{}(address)); index != HashChains::kEnd;
             index = by_hash_.after(index)) {
            if (addresses_[index] == address) visit(fi_addr_t{index});
        }
    }

    void set_user_id(fi_addr_t index, fi_addr_t user_id) { user_ids_[index] = user_id; }
    fi_addr_t source_id(fi_addr_t index) const; // what completions call it

private:
    std::vector<Address> addresses_;
    HashChains by_hash_;
    std::set<fi_addr_t> free_;
    std::unordered_map<fi_addr_t, fi_addr_t> user_ids_;
};

} // namespace ibx
