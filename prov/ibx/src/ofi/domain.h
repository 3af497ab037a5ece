#pragma once

#include <rdma/fi_domain.h>

#include "ofi/eq.h"
#include "worker/background.h"
#include "worker/closing.h"
#include "worker/open_workers.h"

namespace ibx::ofi {

struct Domain : Object<Domain, fid_domain> {
    Domain(Fabric& owner, const fi_info* info, void* context);
    void before_closing() { wait_for_lingering(worker); }

    const Use<Fabric> fabric;
    Use<Eq> eq; // for endpoints that have none of their own
    ibx::Domain core;
    Worker worker;
    const sa_family_t family;
    const bool serialised; // FI_THREAD_DOMAIN

private:
    OpenWorker open_worker_{worker};
    Upkeep upkeep_;
    Standby standby_;
    Listed<Domain> listed_{*this};
};

int open_domain(fid_fabric* fabric, fi_info* info, fid_domain** result, void* context) noexcept;

// The object that is being bound, which must be open on `domain`.
template <typename T>
T& of_domain(const Domain& domain, fid* handle) {
    T& object = T::from(handle);
    require(&*object.domain == &domain, "the two objects belong to different domains", FI_EDOMAIN);
    return object;
}

} // namespace ibx::ofi
