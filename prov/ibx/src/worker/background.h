#pragma once

#include "worker/worker.h"

// What the service thread does for a domain.
namespace ibx {

// Connection events, timers and keepalive, whatever the application is doing.
class Upkeep final : Service::Task {
public:
    Upkeep(Engine& engine, const Locality& adapter) : engine_(engine), adapter_(adapter) {}

private:
    TimePoint serve(TimePoint now, bool signalled) noexcept override;

    Engine& engine_;
    std::optional<Locality> adapter_; // until the thread has moved there
    Service::Membership membership_{*this, engine_.upkeep_fds};
};

// Progresses a domain that the application has left alone for a tick. That one rule serves automatic
// progress, passive RMA targets, and sends that were still queued when their call returned. While the
// application polls, this only reads a counter; while it stays away, this sleeps on the links.
class Standby final : Service::Task {
public:
    Standby(Engine& engine, Duration tick) : engine_(engine), tick_(tick) {}

private:
    TimePoint serve(TimePoint now, bool signalled) noexcept override;
    void park();
    void unpark() noexcept;

    Engine& engine_;
    const Duration tick_;
    TimePoint last_active_{};
    bool parked_ = false;
    FdSet watched_;
    Service::Membership membership_{*this, watched_};
};

} // namespace ibx
