#include "ofi/domain.h"

#include "link/ports.h"
#include "ofi/addresses.h"
#include "ofi/attributes.h"
#include "ofi/auth_keys.h"
#include "ofi/endpoint.h"
#include "ofi/scalable_endpoint.h"
#include "worker/state_socket.h"

namespace ibx::ofi {
namespace {

using namespace std::chrono_literals;

ibx::Domain open_core(const Fabric& fabric, const fi_info* info) {
    fabric.refuse_if_inherited();
    require(info && info->domain_attr, "fi_domain needs an fi_info from fi_getinfo");
    const Settings settings = with_traffic_class(Settings::from_environment(), info);
    require_granted(fabric.api_version, *info, settings);
    KeyMode keys = key_mode(*info);
    keys.domain_key =
        read_auth_key(fabric.api_version, info->domain_attr->auth_key, info->domain_attr->auth_key_size);
    if (keys.has_gpus) gpu::is_p2p_disabled(); // so that a bad value is refused here on every link
    return {{find_port(info->domain_attr->name, settings)}, settings, keys};
}

Duration progress_interval(const Settings& settings, const fi_info& info) {
    return settings.progress_interval.value_or(info.domain_attr->data_progress == FI_PROGRESS_AUTO ? 1ms
                                                                                                   : 10ms);
}

int bind_to_domain(fid* handle, fid* other, uint64_t flags) {
    Domain& domain = Domain::from(handle);
    return exclusively(domain.core, [&] {
        require(other && other->fclass == FI_CLASS_EQ && !domain.eq, "a domain takes one event queue");
        require_flags(flags, 0);
        domain.eq = Use(Eq::from(other));
    });
}

fi_ops domain_fid_ops = fid_ops(Domain::close, bind_to_domain, control_keys);

fi_ops_domain domain_ops{
    .size = sizeof(fi_ops_domain),
    .av_open = open_on<Av, Domain>,
    .cq_open = open_on<Cq, Domain>,
    .endpoint = open_on<Ep, Domain>,
    .scalable_ep = open_scalable_endpoint,
    .cntr_open = open_on<Cntr, Domain>,
    .poll_open = open_poll_set,
    .stx_ctx = open_on_nullable<SharedTransmit, Domain>,
    .srx_ctx = open_on_nullable<SharedContext, Domain>,
    .query_atomic = query_atomic,
    .query_collective = query_collective,
    .endpoint2 =
        [](fid_domain* domain, fi_info* info, fid_ep** result, uint64_t flags, void* context) {
            return flags ? -FI_EBADFLAGS : open_on<Ep, Domain>(domain, info, result, context);
        },
};

} // namespace

Domain::Domain(Fabric& owner, const fi_info* info, void* context)
    : Object(FI_CLASS_DOMAIN, domain_fid_ops, context),
      fabric(owner),
      core(open_core(owner, info)),
      workers(core, info->domain_attr->threading == FI_THREAD_DOMAIN, locate(core.port()),
              progress_interval(core.settings, *info)),
      family(source_address(*info, core.port()).family()) {
    serve_state_dumps();
    ops = &domain_ops;
    mr = &mr_ops;
}

void Domain::before_closing() {
    workers.wait_for_lingering();
    if (core.regions.mode().has_gpus) gpu::close_idle_mappings();
}

} // namespace ibx::ofi
