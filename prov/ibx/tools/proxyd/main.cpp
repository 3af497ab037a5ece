#include <sys/resource.h>

#include <csignal>
#include <cstdio>

#include "daemon.h"
#include "link/shm/sealed_memory.h"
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
    std::signal(SIGXFSZ, SIG_IGN); // a log that has reached `ulimit -f` must not end the service
    shm::largest_bulk_area();      // fails now if that limit leaves no room for rings

    proxyd::Daemon daemon(*options, settings);
    std::fprintf(stderr, "ibx_proxyd: listening at %s%s\n", quote(options->socket).c_str(),
                 verbs_driver().ports(settings).empty() ? ", though there is no RDMA adapter yet" : "");
    daemon.run();
    return 0;
} catch (const std::exception& caught) {
    std::fprintf(stderr, "ibx_proxyd: %s\n", caught.what());
    return ibx::code_of(caught) == FI_EINVAL ? 2 : 1;
}
