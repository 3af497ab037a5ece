#pragma once

#include <list>

#include "ofi/av.h"

namespace ibx::ofi {

// An ordered subset of an address vector: the members of a collective group.
struct AvSet : Object<AvSet, fid_av_set> {
    AvSet(Av& owner, const fi_av_set_attr& attributes, void* context);

    const std::list<fi_addr_t>& members() const { return members_; }
    bool contains(fi_addr_t address) const { return places_.contains(address); }

    // Each says whether it changed the set.
    bool append(fi_addr_t address);
    bool remove(fi_addr_t address);

    // An endpoint on any worker may be reading it, to join.
    static auto changing_call(auto* handle, auto body) noexcept {
        return exclusively(from(handle).av->domain->core, [&] { return body(from(handle)); });
    }

    const Use<Av> av;

private:
    std::list<fi_addr_t> members_;
    std::unordered_map<fi_addr_t, std::list<fi_addr_t>::iterator> places_;
};

} // namespace ibx::ofi
