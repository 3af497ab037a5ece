#pragma once

#include "ofi/domain.h"

namespace ibx::ofi {

struct Av : Object<Av, fid_av> {
    Av(Domain& owner, fi_av_attr& attributes, void* context);
    ~Av();

    const Use<Domain> domain;
    const bool reports_by_event;
    Use<Eq> eq;
    AddressTable table;
};

int open_av(fid_domain* domain, fi_av_attr* attributes, fid_av** result, void* context) noexcept;

} // namespace ibx::ofi
