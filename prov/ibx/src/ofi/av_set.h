#pragma once

#include <rdma/fi_collective.h>

#include "ofi/av.h"

namespace ibx::ofi {

// An ordered subset of an address vector: the members of a collective group.
struct AvSet : Object<AvSet, fid_av_set> {
    AvSet(Av& owner, const fi_av_set_attr& attributes, void* context);

    const Use<Av> av;
    std::vector<fi_addr_t> members;
};

int open_av_set(fid_av* av, fi_av_set_attr* attributes, fid_av_set** result, void* context) noexcept;

} // namespace ibx::ofi
