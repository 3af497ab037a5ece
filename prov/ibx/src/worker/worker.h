#pragma once

#include <list>

#include "session/outbox.h"
#include "support/threads/biased_lock.h"
#include "worker/dispatch.h"
#include "worker/domain.h"
#include "worker/drain.h"

namespace ibx {

class Uncancellable;
struct InProcess;

// The unit of progress and of locking: links, operations, timers and endpoints, all used under `lock`.
// Workers of one domain run in parallel. Each libfabric domain has one.
class Worker : public Hook<>, public Hook<InProcess> {
public:
    // `serialised`: the application promises one thread at a time. Throws Failure.
    Worker(Domain& its_domain, bool serialised);
    ~Worker();

    // It is made and destroyed under the lock.
    std::shared_ptr<Endpoint> open_endpoint(bool is_msg, const AuthKey& key = {});

    // Handles one batch from each link, sends what that calls for, and says whether there was anything.
    [[gnu::always_inline]] bool progress() noexcept {
        const bool anything = take_batches();
        if (!scheduler.to_flush.empty()) follow_up();
        return anything;
    }
    // The same for the application, which keeps the service thread away by calling it.
    [[gnu::always_inline]] bool poll() noexcept {
        polled_.store(true, std::memory_order_relaxed);
        return progress();
    }
    // The same until nothing more comes, but not for long, as the application may want the lock.
    bool catch_up() noexcept;

    // Whether the application has polled since the last time that this was asked. It needs no lock.
    bool was_polled() { return polled_.exchange(false, std::memory_order_relaxed); }

    // Arms the links and polls again. Sleeping is safe only if this returns true.
    bool prepare_to_sleep() noexcept;
    // The whole of poll, arm, poll again, for an application that sleeps in a loop of its own. It tries
    // a few times, since frames that complete nothing are no reason to stay awake.
    bool settle() noexcept;

    // Polls, and sleeps on `wakeup`, until ready() holds. Call it without the lock; ready() runs with it.
    // While it sleeps, the thread may be cancelled if it could before `uncancellable`.
    enum class WaitEnd { ready, deadline, signal };
    WaitEnd wait(Wakeup& wakeup, TimePoint deadline, const Uncancellable& uncancellable,
                 const std::function<bool()>& ready);

    Domain& domain;
    FdSet upkeep_fds; // the links' events, the listeners, and the scheduler's upkeep_event
    LinkSet links;
    BiasedLock lock;
    Scheduler scheduler;
    Operations operations;
    List<Endpoint> endpoints;
    std::list<Drain> lingering; // closed FI_EP_MSG endpoints that the service thread is draining

private:
    [[gnu::always_inline]] bool take_batches() noexcept {
        return links.poll([](std::span<const LinkEvent> events) __attribute__((always_inline)) {
            if (events.size() == 1) return dispatch_one(events.front());
            dispatch(events);
        });
    }
    void follow_up() noexcept;

    std::atomic<bool> polled_ = false;
};

// All of a process's workers, for the state dump and for the process's exit.
struct OpenWorkers {
    std::timed_mutex mutex;
    List<Worker, InProcess> entries;
};

// Runs `change` with the domain's control lock and the lock of each of its workers. The caller has none of
// them.
void with_workers_stopped(Domain& domain, const std::function<void()>& change);

} // namespace ibx
