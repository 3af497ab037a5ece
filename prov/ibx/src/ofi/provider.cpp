// The provider's entry point, which is the library's only exported symbol.

#include <rdma/providers/fi_prov.h>

#include "ofi/fabric.h"
#include "ofi/info.h"
#include "support/settings.h"
#include "worker/closing.h"

namespace {

// libfabric skips a provider whose API is older than the application asks for, so this names the newest
// one that ibx serves, not that of the headers it was built with.
fi_provider provider = {
    .version = FI_VERSION(IBX_MAJOR_VERSION, IBX_MINOR_VERSION),
    .fi_version = FI_VERSION(2, 6),
    .name = "ibx",
    .getinfo = ibx::ofi::get_info,
    .fabric = ibx::ofi::open_fabric,
    .cleanup = ibx::drain_at_exit,
};

} // namespace

// This runs in every process that loads libfabric, whether or not it uses ibx, so it only names the settings.
extern "C" [[gnu::visibility("default")]] fi_provider* fi_prov_ini() {
    ibx::log::attach(provider);
    for (const ibx::SettingSpec& spec : ibx::setting_specs()) {
        fi_param_define(&provider, spec.name, FI_PARAM_STRING, "%s (default: %s)", spec.help,
                        spec.default_value);
    }
    return &provider;
}
