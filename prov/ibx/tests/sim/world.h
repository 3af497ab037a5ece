// What all parts of the simulated adapter share: the lock, the scheduler, faults and violations.
#pragma once

#include <fcntl.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <list>
#include <map>
#include <optional>
#include <thread>
#include <unordered_map>

#include "sim/control.h"

namespace ibx::sim {

using Span = std::chrono::nanoseconds;

// Something with work of its own to do, one step at a time.
class Actor {
public:
    Actor() = default;
    Actor(const Actor&) = delete;
    Actor& operator=(const Actor&) = delete;
    virtual ~Actor();

    // Call whenever step() may have become able to do something.
    void wake();
    static bool step_any();

private:
    // False when it is blocked or has nothing to do.
    virtual bool step() = 0;
    void sleep();

    std::optional<size_t> awake_at_;
    unsigned delay_ = 0;
};

// Holds the one lock during a call from outside. Unless delivery is stepped, lets everything happen at its
// end. The thread cannot be cancelled meanwhile, as an adapter's data path has no cancellation point.
class Call {
public:
    Call();
    Call(const Call&) = delete;
    Call& operator=(const Call&) = delete;
    ~Call();

private:
    int cancel_state_ = 0;
};

struct World {
    Config config;
    Counters counters{};
    LiveObjects live{};
    uint64_t random_state = 0;
    uint32_t last_number = 0;
    std::vector<std::string> violations;
    std::function<void(Point)> point_hook;
    std::function<void(Frame&)> frame_hook;
    std::function<bool(Frame&)> datagram_hook;
    std::function<void(std::vector<std::byte>&)> accept_hook;
    std::unordered_map<int, int> refusals; // by adapter
    uint64_t calls_until_failure = 0;
    std::string call_to_fail;
    std::string failed_call;
    bool teardowns_may_block = false;
    bool holding_teardowns = false;
    size_t teardowns_to_hold = 0;
    size_t held_teardowns = 0;
    Span clock{};
    std::multimap<Span, std::function<void()>> timers;
};

World& world();

inline const Limits& limits() { return world().config.limits; }
inline bool is_iwarp() { return world().config.personality == Personality::iwarp; }
inline bool has_datagrams() { return limits().datagrams && !is_iwarp(); }
inline bool has_timeouts() { return world().config.retry_stretch > 0; }
inline void write_to_socket() {
    if (world().config.quirks.raises_sigpipe) raise(SIGPIPE);
}
// For queue pairs, ids and keys. None is used twice, so a stale one finds nothing.
inline uint32_t next_number() { return ++world().last_number; }

// The task may outlive any object, so it has to find its own by number.
inline void run_at(Span time, std::function<void()> task) { world().timers.emplace(time, std::move(task)); }

uint64_t random_below(uint64_t bound);
void violation(std::string_view rule, const std::string& explanation);
// Counts a call that could fail, and says whether this one is to.
bool fault_strikes(std::string_view call);
// Call without the lock.
void reach(Point point);
// Releases the lock for a moment.
void let_others_run();
// Blocks, with the lock released, if hold_teardowns() says so.
void wait_in_teardown();

inline int fail_with(int error) {
    errno = error;
    return -1;
}

inline std::nullptr_t null_with(int error) {
    errno = error;
    return nullptr;
}

// State that must outlive static destructors, since providers clean up after those.
template <typename T>
T& immortal() {
    static T* const instance = new T;
    return *instance;
}

// The events of one object that were fetched and are not acknowledged yet.
class FetchedEvents {
public:
    void add();
    void acknowledge(unsigned count);
    // The real libraries block until the count is zero, which only another thread can bring about.
    void await(std::string_view call) const;

private:
    unsigned count_ = 0;
    std::thread::id fetcher_;
};

// A queue whose fd is readable while it holds something.
template <typename Event>
class EventQueue {
public:
    EventQueue() = default;
    EventQueue(const EventQueue&) = delete;
    EventQueue& operator=(const EventQueue&) = delete;
    ~EventQueue() { close(fd_); }

    int descriptor() const { return fd_; }

    void push(Event event, const void* subject) {
        places_[subject].push_back(events_.insert(events_.end(), {subject, std::move(event)}));
        eventfd_write(fd_, 1);
    }

    // Takes out the events about one object, oldest first.
    std::list<Event> extract(const void* subject) {
        std::list<Event> taken;
        const auto places = places_.extract(subject);
        if (!places) return taken;
        for (const auto place : places.mapped()) {
            taken.push_back(std::move(place->second));
            events_.erase(place);
        }
        clear_if_empty();
        return taken;
    }

    // Call without the lock. Blocks as read() on the fd would, and returns 0, or -1 with errno set.
    int fetch(std::string_view name, const std::function<void(Event&)>& consume) {
        do {
            const Call call;
            if (events_.empty()) continue;
            if (fault_strikes(name)) return fail_with(EINTR);
            auto [subject, event] = std::move(events_.front());
            places_[subject].pop_front();
            if (places_[subject].empty()) places_.erase(subject);
            events_.pop_front();
            clear_if_empty();
            consume(event);
            return 0;
        } while (wait_until_readable());
        return -1;
    }

private:
    void clear_if_empty() {
        eventfd_t count = 0;
        if (events_.empty()) eventfd_read(fd_, &count);
    }

    bool wait_until_readable() const {
        pollfd readable{fd_, POLLIN, 0};
        errno = EAGAIN;
        return !(fcntl(fd_, F_GETFL) & O_NONBLOCK) && poll(&readable, 1, -1) > 0;
    }

    int fd_ = eventfd(0, EFD_CLOEXEC);
    using Events = std::list<std::pair<const void*, Event>>;
    Events events_;
    std::unordered_map<const void*, std::list<typename Events::iterator>> places_;
};

} // namespace ibx::sim
