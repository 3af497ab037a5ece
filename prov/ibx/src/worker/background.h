#pragma once

#include "memory/topology.h"
#include "support/threads/service.h"
#include "worker/worker.h"

// The two things that the process's service thread does for each worker.
namespace ibx {

// Connection requests, the links' events, timers and sweeps, whatever the application is doing.
class Upkeep final : Service::Task {
public:
    Upkeep(Worker& worker, const Locality& adapter) : worker_(worker), adapter_(adapter) {}

private:
    TimePoint serve(TimePoint now, bool signalled) noexcept override;
    void sweep(TimePoint now) noexcept;

    Worker& worker_;
    std::optional<Locality> adapter_; // until the thread has moved there
    const TimePoint opened_ = now();
    TimePoint next_sweep_{};
    TimePoint next_lingering_{};
    size_t dormant_since_trim_ = 0;
    Service::Membership membership_{*this, worker_.upkeep_fds};
};

// Progresses a worker that the application has left alone for a tick. That one rule serves automatic
// progress, passive RMA targets, and sends that were still queued when their call returned. While the
// application polls, this only reads a flag; while it stays away, this sleeps on the links.
class Standby final : Service::Task {
public:
    Standby(Worker& worker, Duration tick) : worker_(worker), tick_(tick) {
        watched_.add(worker.scheduler.standby_event.fd());
    }

private:
    TimePoint serve(TimePoint now, bool signalled) noexcept override;
    void park();
    void unpark() noexcept;

    Worker& worker_;
    const Duration tick_;
    TimePoint last_active_{};
    bool parked_ = false;
    FdSet watched_;
    Service::Membership membership_{*this, watched_};
};

} // namespace ibx
