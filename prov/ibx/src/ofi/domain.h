#pragma once

#include <rdma/fi_atomic.h>
#include <rdma/fi_collective.h>

#include "ofi/eq.h"
#include "worker/closing.h"

// fi_domain(3). It owns one ibx::Domain and its workers.
namespace ibx::ofi {

struct Domain : Object<Domain, fid_domain> {
    Domain(Fabric& owner, const fi_info* info, void* context);
    void before_closing();

    const Use<Fabric> fabric;
    Use<Eq> eq; // for endpoints that have none of their own; any worker's lock is enough to read it
    ibx::Domain core;
    WorkerPool workers;
    const sa_family_t family;

private:
    Listed<Domain> listed_{*this};
};

// The calls on a domain that atomics.cpp, collectives.cpp, poll_set.cpp and mr.cpp implement.
int query_atomic(fid_domain*, fi_datatype, fi_op, fi_atomic_attr*, uint64_t flags) noexcept;
int query_collective(fid_domain*, fi_collective_op, fi_collective_attr*, uint64_t flags) noexcept;
int open_poll_set(fid_domain* domain, fi_poll_attr* attributes, fid_poll** result) noexcept;
int control_keys(fid* domain, int command, void* argument) noexcept; // fi_mr_map_raw and fi_mr_unmap_key
extern fi_ops_mr mr_ops;

// The object that is being bound, which must be open on `domain`.
template <typename T>
T& of_domain(const Domain& domain, fid* handle) {
    T& object = T::from(handle);
    require(&*object.domain == &domain, "the two objects belong to different domains", FI_EDOMAIN);
    return object;
}

} // namespace ibx::ofi
