#pragma once

#include <atomic>
#include <mutex>
#include <vector>

#include "support/handles.h"
#include "support/runtime.h"

namespace ibx {

// The process's one background loop: connection events, timers, and progress for idle applications.
class Service {
public:
    class Task {
    public:
        // Runs when a watched descriptor is readable (`signalled`), and when the time that it last
        // returned has come.
        virtual TimePoint serve(TimePoint now, bool signalled) noexcept = 0;

        // Such a task runs after all others that are ready with it.
        virtual bool goes_last() const { return false; }

    protected:
        ~Task() = default;
    };

    // Keeps a task in the loop. Destroying it waits for a serve() under way, so hold no lock that
    // serve() takes. It must be the last member of its owner.
    class Membership {
    public:
        Membership(Task& task, const FdSet& watched);
        Membership(const Membership&) = delete;
        ~Membership();

    private:
        friend class Service;
        Service& service_;
        Task& task_;
        const FdSet& watched_;
        TimePoint due_{};
        bool signalled_ = false;
    };

    Service();

    // Serves each task that is signalled or due, and says when to call again if fd() stays silent.
    TimePoint step() noexcept;
    int fd() const { return watched_.fd(); }

private:
    void add(Membership& member);
    void remove(Membership& member) noexcept;

    FdSet watched_;
    Bell newcomer_;
    std::mutex mutex_;
    std::vector<Membership*> members_;
    bool running_ = false;
};

} // namespace ibx
