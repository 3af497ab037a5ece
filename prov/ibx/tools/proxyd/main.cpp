#include <sys/resource.h>

#include <cstdio>

#include "daemon.h"
#include "support/failure.h"

namespace {

// Each connection takes descriptors, and pinned memory for its queue pair.
void raise_soft_limit(int resource) {
    rlimit limit{};
    getrlimit(resource, &limit);
    limit.rlim_cur = limit.rlim_max;
    setrlimit(resource, &limit);
}

} // namespace

int main(int argc, char** argv) try {
    using namespace ibx;
    const Settings settings = Settings::from_environment();
    const auto options = proxyd::Options::parse(argc, argv, settings.proxy_socket);
    if (!options) return 0;
    raise_soft_limit(RLIMIT_NOFILE);
    raise_soft_limit(RLIMIT_MEMLOCK);

    proxyd::Daemon daemon(*options, settings);
    std::fprintf(stderr, "ibx_proxyd: listening at %s%s\n", quote(options->socket).c_str(),
                 verbs_driver().ports(settings).empty() ? ", though there is no RDMA adapter yet" : "");
    daemon.run();
    return 0;
} catch (const std::exception& caught) {
    std::fprintf(stderr, "ibx_proxyd: %s\n", caught.what());
    return ibx::code_of(caught) == FI_EINVAL ? 2 : 1;
}
