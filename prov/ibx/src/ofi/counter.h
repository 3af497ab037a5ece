#pragma once

#include "ofi/domain.h"

namespace ibx::ofi {

struct Cntr : Object<Cntr, fid_cntr> {
    Cntr(Domain& owner, const fi_cntr_attr& attributes, void* context);

    bool prepare_to_sleep();

    // Whether either value has changed since the last call.
    bool take_change();

    const Use<Domain> domain;
    Engine& engine;
    Counter counter;
    const bool waitable;
    uint64_t errors_seen = 0; // by the application, so that each error ends one wait

private:
    std::pair<uint64_t, uint64_t> last_values_;
};

int open_counter(fid_domain* domain, fi_cntr_attr* attributes, fid_cntr** result, void* context) noexcept;

} // namespace ibx::ofi
