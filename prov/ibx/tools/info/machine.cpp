#include "info/machine.h"

#include <sys/uio.h>
#include <sys/wait.h>
#include <unistd.h>

#include "support/failure.h"

namespace ibx::info {
namespace {

int read_from(pid_t other) {
    static char byte;
    const iovec place{&byte, 1};
    return process_vm_readv(other, &place, 1, &place, 1, 0) == 1 ? 0 : errno;
}

// Yama lets a process read itself and its children, so only siblings show what two ranks may do.
int try_reading_a_sibling() {
    int ends[2];
    checked(pipe(ends), "creating a pipe");
    const pid_t target = checked(fork(), "starting a process");
    if (target == 0) {
        close(ends[1]);
        char never;
        _exit(read(ends[0], &never, 1));
    }
    const pid_t reader = checked(fork(), "starting a process");
    if (reader == 0) _exit(read_from(target));
    int status = 0;
    waitpid(reader, &status, 0);
    for (const int end : ends) close(end);
    waitpid(target, nullptr, 0);
    return WIFEXITED(status) ? WEXITSTATUS(status) : EPERM;
}

} // namespace

Machine::Machine()
    : settings(Settings::from_environment()),
      cache(CacheLimits::from_environment()),
      sibling_read_error(try_reading_a_sibling()) {
    try {
        ports = verbs_driver().ports(settings);
    } catch (const Failure& failure) {
        ports_failure = failure.what();
    }
}

bool Machine::wants_adapter() const {
    return settings.link == LinkChoice::automatic || settings.link == LinkChoice::verbs;
}

bool Machine::wants_shared_memory() const {
    return settings.link == LinkChoice::automatic || settings.link == LinkChoice::shm;
}

std::vector<Route> Machine::routes() const {
    if (settings.link == LinkChoice::proxy) return {{"proxy"}};
    std::vector<Route> routes;
    if (wants_shared_memory()) routes.push_back({"shm"});
    for (const Port& port : ports) {
        if (wants_adapter() && is_usable(port)) routes.push_back({"verbs", &port});
    }
    return routes;
}

} // namespace ibx::info
