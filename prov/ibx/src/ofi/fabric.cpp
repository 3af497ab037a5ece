#include "ofi/fabric.h"

#include "ofi/domain.h"
#include "ofi/passive_endpoint.h"
#include "ofi/requests.h"

namespace ibx::ofi {
namespace {

constexpr decltype(fi_ops_fabric::domain) open_domain = open_on_nullable<Domain, Fabric, log::Level::error>;

fi_ops fabric_fid_ops = fid_ops(Fabric::close);

fi_ops_fabric fabric_ops{
    .size = sizeof(fi_ops_fabric),
    .domain = open_domain,
    .passive_ep = open_passive_endpoint,
    .eq_open = open_on_nullable<Eq, Fabric>,
    .wait_open = open_wait_set,
    .trywait = try_wait,
    .domain2 =
        [](fid_fabric* fabric, fi_info* info, fid_domain** result, uint64_t flags, void* context) {
            return flags ? -FI_EBADFLAGS : open_domain(fabric, info, result, context);
        },
};

} // namespace

Fabric::Fabric(const fi_fabric_attr& attributes, void* context)
    : Object(FI_CLASS_FABRIC, fabric_fid_ops, context), name(attributes.name) {
    ops = &fabric_ops;
    take_request(nullptr); // allocates the process's table now, so that the destructor cannot fail
}

Fabric::~Fabric() { refuse_requests_of(*this); }

int open_fabric(fi_fabric_attr* attributes, fid_fabric** result, void* context) noexcept {
    return open_object<Fabric>(result, *attributes, context);
}

} // namespace ibx::ofi
