#pragma once

#include "support/net/address.h"
#include "support/text.h"

namespace ibx {

// The addresses that share their first bits with one address.
class Subnet {
public:
    Subnet(const Address& member, unsigned prefix_length) : prefix_length_(prefix_length) {
        Address::Ip ip = member.ip();
        for (unsigned bit = prefix_length; bit < 8 * ip.size(); ++bit) ip[bit / 8] &= ~(0x80 >> bit % 8);
        base_ = {member.family(), ip, 0};
    }

    const Address& base() const { return base_; }
    bool contains(const Address& address) const { return Subnet(address, prefix_length_).base_ == base_; }
    std::string text() const { return concat(base_.host(), "/", prefix_length_); } // "192.0.2.0/24"

private:
    Address base_;
    unsigned prefix_length_;
};

} // namespace ibx
