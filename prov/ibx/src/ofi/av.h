#pragma once

#include "ofi/domain.h"

// fi_av(3). An address vector owns the table of addresses, and tells its endpoints of each change.
namespace ibx::ofi {

struct Av : Object<Av, fid_av> {
    Av(Domain& owner, fi_av_attr& attributes, void* context);

    // Every worker reads it, so a change stops them all, and any one's lock is enough to read it.
    static auto changing_call(auto* handle, auto body) noexcept {
        return exclusively(from(handle).domain->core, [&] { return body(from(handle)); });
    }

    const Use<Domain> domain;
    const bool reports_by_event;
    const bool has_user_ids; // they are set after insertion
    Use<Eq> eq;
    // Shared, because unread completions refer to it.
    const std::shared_ptr<AddressTable> shared_table;
    AddressTable& table = *shared_table;
    List<Endpoint, Addressing> endpoints; // those that are enabled
};

} // namespace ibx::ofi
