#pragma once

#include <rdma/fabric.h>

#include <bit>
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
    explicit AddressTable(int context_bits = 0) : context_bits_(context_bits) {}

    // fi_rx_addr() puts a scalable endpoint's context above the index, in the top bits.
    bool can_name(uint8_t context) const { return uint64_t{context} >> context_bits_ == 0; }
    fi_addr_t context_field(uint8_t context) const { return std::rotr(fi_addr_t{context}, context_bits_); }
    uint64_t context_in(fi_addr_t address) const {
        return std::rotl(address ^ index_in(address), context_bits_);
    }
    fi_addr_t index_in(fi_addr_t address) const { return address << context_bits_ >> context_bits_; }

    // Completions name the address by its user ID, if it has one.
    fi_addr_t insert(const Address& address, std::optional<fi_addr_t> user_id = {});
    void remove(fi_addr_t index);

    const Address* at(fi_addr_t index) const {
        return index < addresses_.size() && addresses_[index].valid() ? &addresses_[index] : nullptr;
    }
    fi_addr_t end() const { return addresses_.size(); } // no index is this high
    fi_addr_t find(const Address& address) const;       // the lowest index, or FI_ADDR_NOTAVAIL
    // Every index at which the address stands, whatever its context.
    void for_each_index(const Address& name, auto visit) const {
        const Address address = name.with_context(0);
        for (auto index = by_hash_.first(std::hash<Address>{}(address)); index != HashChains::kEnd;
             index = by_hash_.after(index)) {
            if (addresses_[index] == address) visit(fi_addr_t{index});
        }
    }

    void set_user_id(fi_addr_t index, fi_addr_t user_id) { user_ids_[index] = user_id; }
    fi_addr_t source_id(fi_addr_t index) const; // what completions call it

private:
    const int context_bits_;
    std::vector<Address> addresses_;
    HashChains by_hash_;
    std::set<fi_addr_t> free_;
    std::unordered_map<fi_addr_t, fi_addr_t> user_ids_;
};

} // namespace ibx
