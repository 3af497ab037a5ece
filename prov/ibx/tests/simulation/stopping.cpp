#include "simulation/stopping.h"

#include <pthread.h>

#include <cerrno>

#include "worker/worker.h"

// There is only one thread, so a lock that is taken does not come free by waiting.
extern "C" int __wrap_pthread_mutex_timedlock(pthread_mutex_t* mutex, const timespec* /*deadline*/) {
    return pthread_mutex_trylock(mutex) == 0 ? 0 : ETIMEDOUT;
}

namespace ibx::simulation {

std::shared_ptr<void> stop_domain(size_t number) {
    for (Worker& worker : per_process<OpenWorkers>().entries) {
        if (number-- == 0) return std::make_shared<BiasedLock::AnyThread>(worker.lock);
    }
    throw std::out_of_range("no such domain is open");
}

} // namespace ibx::simulation
