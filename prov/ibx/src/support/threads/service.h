#pragma once

#include <mutex>
#include <optional>

#include "support/handles.h"
#include "support/list.h"
#include "support/timers.h"

// The service thread, and the tasks that it runs.
namespace ibx {

// The process's one background loop: connection events, timers, and progress for idle applications.
class Service {
public:
    class Task {
    public:
        // The answer of a task that could not get its lock. It is called again a little later, and its
        // descriptors are ignored until then.
        static constexpr TimePoint kBusy = TimePoint::min();

        // Runs when a watched descriptor is readable (`signalled`), and when the time that it last
        // returned has come. All other tasks wait for it, so it must not block.
        virtual TimePoint serve(TimePoint now, bool signalled) noexcept = 0;
        // Such a task runs after all others that are ready with it.
        virtual bool goes_last() const { return false; }

    protected:
        ~Task() = default;
    };

    // Keeps a task in the loop. Destroying it waits for a serve() under way. It must be the last member of
    // its owner.
    class Membership : public Hook<> {
    public:
        Membership(Task& task, const FdSet& watched);
        Membership(const Membership&) = delete;
        ~Membership();

    private:
        friend class Service;

        Service& service_;
        Task& task_;
        const FdSet& watched_;
        std::optional<Timers<Membership>::Timer> timer_;
        Duration pause_{}; // since the task was last busy
        bool signalled_ = false;
    };

    Service();

private:
    // Serves each task that is signalled or due, and says when to run again if no descriptor is ready.
    TimePoint step() noexcept;
    void serve(Membership& member, TimePoint now) noexcept;

    FdSet watched_;
    EventFd member_added_;
    std::mutex mutex_;
    Timers<Membership> timers_;
    bool running_ = false;
};

} // namespace ibx
