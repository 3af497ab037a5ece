#include "worker/worker.h"

#include "support/threads/cancellation.h"

namespace ibx {
namespace {

constexpr int kPollsBeforeSleep = 256;
constexpr int kBatchesToCatchUp = 64;

void stop_from(Worker* worker, const std::function<void()>& change) {
    if (!worker) return change();
    const BiasedLock::AnyThread held(worker->lock);
    stop_from(worker->domain.workers.after(*worker), change);
}

} // namespace

Worker::Worker(Domain& its_domain, bool serialised)
    : domain(its_domain), links(domain.devices, upkeep_fds), lock(serialised) {
    upkeep_fds.add(scheduler.upkeep_event.fd());
    OpenWorkers& open = per_process<OpenWorkers>();
    const std::scoped_lock lists(open.mutex, domain.control);
    open.entries.push_back(*this);
    domain.workers.push_back(*this);
}

Worker::~Worker() {
    const std::scoped_lock lists(per_process<OpenWorkers>().mutex, domain.control);
    Hook<InProcess>::unlink();
    Hook<>::unlink();
}

std::shared_ptr<Endpoint> Worker::open_endpoint(bool is_msg, const AuthKey& key) {
    const WorkerParts parts{operations, scheduler, links, domain.regions, domain.port(), domain.settings};
    auto endpoint = std::make_shared<Endpoint>(*this, parts, is_msg, key);
    endpoints.push_back(*endpoint);
    return endpoint;
}

void Worker::follow_up() noexcept {
    flush_listed_peers(scheduler);
    if (!std::exchange(scheduler.copy_is_waiting, false)) return;
    take_batches();
    flush_peers(scheduler);
}

bool Worker::catch_up() noexcept {
    int batches = 0;
    while (batches < kBatchesToCatchUp && progress()) ++batches;
    return batches > 0;
}

bool Worker::prepare_to_sleep() noexcept {
    links.arm();
    return !progress();
}

bool Worker::settle() noexcept {
    for (int round = 0; round < 4; ++round) {
        poll();
        if (prepare_to_sleep()) return true;
    }
    return false;
}

Worker::WaitEnd Worker::wait(Wakeup& wakeup, TimePoint deadline, const Uncancellable& uncancellable,
                             const std::function<bool()>& ready) {
    struct Sleeper {
        // It is still asleep here only if the thread was cancelled.
        ~Sleeper() {
            if (!asleep) return;
            const BiasedLock::AnyThread held(lock);
            wakeup.wake(ticket);
        }
        BiasedLock& lock;
        Wakeup& wakeup;
        Wakeup::Ticket ticket = 0;
        bool asleep = false;
    } sleeper{lock, wakeup};

    for (bool first = true;; first = false) {
        const bool signalled = !first && uncancellable.allow([&] {
            pthread_testcancel(); // for when the links were too busy for it to sleep
            return sleeper.asleep && !wait_readable(wakeup.fd(), deadline);
        });
        const BiasedLock::Owner held(lock);
        if (std::exchange(sleeper.asleep, false)) wakeup.wake(sleeper.ticket);
        for (int polls = 0; polls < kPollsBeforeSleep; ++polls) {
            poll();
            if (ready()) return WaitEnd::ready;
            if (signalled) return WaitEnd::signal;
            if (polls == 0 && now() >= deadline) return WaitEnd::deadline;
        }
        if (!prepare_to_sleep()) continue;
        if (ready()) return WaitEnd::ready;
        sleeper.ticket = wakeup.fall_asleep();
        sleeper.asleep = true;
    }
}

void with_workers_stopped(Domain& domain, const std::function<void()>& change) {
    const std::lock_guard control(domain.control);
    stop_from(domain.workers.first(), change);
}

} // namespace ibx
