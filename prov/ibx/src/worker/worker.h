#pragma once

#include <list>

#include "memory/regions.h"
#include "memory/topology.h"
#include "support/threads/biased_lock.h"
#include "support/threads/service.h"
#include "worker/closing.h"

namespace ibx {

// How long the service thread waits for a domain's lock before it turns to the others.
constexpr std::chrono::milliseconds kServicePatience{2};

class Uncancellable;

// One domain's links, operations and progress. Everything in a domain is used under `lock`.
class Engine {
public:
    struct Options {
        Port port;
        Settings settings;
        KeyMode key_mode;
        bool serialised; // the application promises one thread at a time
    };

    explicit Engine(const Options& options);

    // Handles one batch from each link, and says whether there was anything.
    [[gnu::always_inline]] bool progress() noexcept {
        const bool anything = take_batches();
        if (!to_flush_.empty()) follow_up();
        return anything;
    }

    // The same for the application, which keeps the service thread away by calling it.
    [[gnu::always_inline]] void poll() noexcept {
        polled_.store(true, std::memory_order_relaxed);
        progress();
    }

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

    // Polls until nothing more comes. Unless ready() then holds, it sleeps until `until`. It too takes
    // the lock itself, and it cannot fail, which suits closing.
    void nap(TimePoint until, const std::function<bool()>& ready);

    // Tries each link in turn. Null if none of them can reach the address.
    ConnectionHandle connect(const Address& local, const Address& remote, bool to_self,
                             const std::function<std::vector<std::byte>(LinkKind)>& greeting_on);
    ConnectionHandle accept(std::unique_ptr<Request> request, Bytes greeting);

    // The peer has something to send. It goes at the end of the batch or the call in hand.
    void flush_soon(Peer& peer) {
        peer.express_limit = 0;
        acknowledge_soon(peer);
    }
    // The same when that is only an ack, which holds nothing else up.
    void acknowledge_soon(Peer& peer) {
        if (!to_flush_.holds(peer)) to_flush_.push_back(peer);
    }
    void flush_peers() noexcept {
        if (!to_flush_.empty()) flush_listed_peers();
    }

    // The peer's link copies when it is polled. That should not wait for the application's next call.
    void copy_soon(Peer& peer) {
        copy_is_waiting_ = true;
        acknowledge_soon(peer);
    }

    void set_timer(Peer& peer, TimePoint due) noexcept;
    // Leaves the rest of these endpoints' draining to the service thread.
    void linger(std::list<Lingering> endpoints) noexcept;

    RegistrationCache* cache() const { return links_.back().device->cache(); }
    std::span<const int> wake_fds() const { return wake_fds_; }
    void report(Statistics& statistics) const;

    // The upkeep task's part: connection events and timers. Says when to call again.
    TimePoint keep_up(TimePoint now) noexcept;
    uint32_t age_in_seconds() const { return age_in_seconds_; } // coarse, and free to read

    // Whether the application has polled since the last time that this was asked. It needs no lock.
    bool was_polled() { return polled_.exchange(false, std::memory_order_relaxed); }

private:
    struct OpenLink {
        LinkKind kind;
        std::unique_ptr<Device> device;
        std::unique_ptr<Link> link;
        // The rest of a batch that there was no memory for. The link rests until it has been handled, so its
        // peers run out of room and wait.
        std::span<const LinkEvent> held_back;
    };
    static std::vector<OpenLink> open_links(const Options& options);
    static void dispatch(std::span<const LinkEvent> events) noexcept;
    // Gives those from the first that there was no memory for.
    static std::span<const LinkEvent> dispatch_while_possible(std::span<const LinkEvent> events) noexcept;
    static void dispatch_one(const LinkEvent& event) noexcept;
    static void dispatch_among_hashed(const LinkEvent& event, Peer& peer) noexcept;
    [[gnu::always_inline]] bool take_batches() noexcept {
        bool anything = false;
        for (Link* const* link = active_.data(); *link; ++link) {
            const std::span<const LinkEvent> events = (*link)->poll();
            if (events.empty()) continue;
            events.size() == 1 ? dispatch_one(events.front()) : dispatch(events);
            anything = true;
        }
        return anything;
    }
    void follow_up() noexcept;
    void flush_listed_peers() noexcept;
    Link& activate(const OpenLink& open);
    void hold_back(std::span<const LinkEvent> events) noexcept;
    bool retry_held_back() noexcept;
    void wake_upkeep_by(TimePoint due) noexcept;
    void sweep(TimePoint now) noexcept;

    // Only links that have had a connection are polled.
    std::array<Link*, 4> active_{}; // ends at the first null
    std::atomic<bool> polled_ = false;
    bool copy_is_waiting_ = false;
    List<Peer, FlushTag> to_flush_;
    std::vector<OpenLink> links_;

public:
    BiasedLock lock;
    Operations operations;
    Regions regions;
    List<Operation, ServingTag> serving; // peers' reads and writes that still use a region
    Timers<Peer> timers;
    List<Endpoint> endpoints;
    const Port port;
    const Settings settings;

    FdSet upkeep_fds;      // the links' events, the listeners, and the bell for new timers
    EventFd standby_event; // work has turned up that no armed link will announce
    std::atomic<bool> standby_parked = false;
    std::list<Lingering> lingering;

private:
    std::vector<int> wake_fds_;
    EventFd timer_event_;
    RationedLog shortages_;
    TimePoint next_lingering_{};
    TimePoint next_upkeep_{};
    TimePoint next_sweep_{};
    const TimePoint opened_ = now();
    uint32_t age_in_seconds_ = 0;
};

} // namespace ibx
