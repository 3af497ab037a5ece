// Linked into the daemon on the simulated adapter: SIGUSR1 fails that adapter's completion queues.
// With IBX_TEST_TWO_ADAPTERS set, there is a second adapter.

#include <csignal>
#include <cstdlib>
#include <thread>

#include "sim/control.h"

namespace {

[[gnu::constructor]] void fail_adapter_on_request() {
    if (std::getenv("IBX_TEST_TWO_ADAPTERS")) ibx::sim::reset({.adapters = 2});
    sigset_t taken;
    sigemptyset(&taken);
    sigaddset(&taken, SIGUSR1);
    sigset_t blocked = taken; // the daemon reads the others from a signalfd, so no thread may take them
    sigaddset(&blocked, SIGTERM);
    sigaddset(&blocked, SIGINT);
    pthread_sigmask(SIG_BLOCK, &blocked, nullptr);
    std::thread([taken] {
        for (int signal = 0; sigwait(&taken, &signal) == 0;) ibx::sim::fail_completion_queues(0);
    }).detach();
}

} // namespace
