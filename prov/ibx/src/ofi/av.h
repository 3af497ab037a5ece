#pragma once

#include "ofi/domain.h"

namespace ibx::ofi {

struct Av : Object<Av, fid_av> {
    Av(Domain& owner, fi_av_attr& attributes, void* context);

    const Use<Domain> domain;
    const bool reports_by_event;
    const bool has_user_ids; // they are set after insertion
    Use<Eq> eq;
    const std::shared_ptr<AddressTable> shared_table =
        std::make_shared<AddressTable>(); // unread completions refer to it
    AddressTable& table = *shared_table;
    List<Endpoint, Addressing> endpoints; // those that are enabled
};

int open_av(fid_domain* domain, fi_av_attr* attributes, fid_av** result, void* context) noexcept;

} // namespace ibx::ofi
