#include "worker/worker.h"

#include <malloc.h>

#include <algorithm>

#include "link/self/self_link.h"
#include "match/matcher.h"
#include "protocol/atomic_ops.h"
#include "session/answering.h"
#include "session/dialling.h"
#include "session/outbox.h"
#include "support/failure.h"
#include "support/threads/cancellation.h"

namespace ibx {
namespace {

using namespace std::chrono_literals;

constexpr Duration kMemoryRetry = 1ms;
constexpr Duration kLingeringInterval = 10ms;
constexpr int kPollsBeforeSleep = 256;
constexpr int kBatchesPerVisit = 64; // bounds how long the service thread keeps the application out

} // namespace

std::vector<Engine::OpenLink> Engine::open_links(const Options& options) {
    std::vector<OpenLink> links;
    for (auto& device : open_devices({&options.port, 1}, options.settings)) {
        auto link = device->open_link();
        links.push_back({device->traits.kind, std::move(device), std::move(link)});
    }
    return links;
}

Engine::Engine(const Options& options)
    : links_(open_links(options)),
      lock(options.serialised, links_.back().device->traits.posts_by_system_call),
      regions(options.key_mode, cache()),
      port(options.port),
      settings(options.settings) {
    prepare_for_atomics();
    upkeep_fds.add(timer_event_.fd());
    for (const OpenLink& open : links_) {
        wake_fds_.push_back(open.link->wake_fd());
        if (open.link->service_fd() >= 0) upkeep_fds.add(open.link->service_fd());
    }
}

Link& Engine::activate(const OpenLink& open) {
    Link& link = *open.link;
    if (!open.held_back.empty()) return link;
    Link*& slot =
        *std::find_if(active_.begin(), active_.end(), [&](Link* other) { return !other || other == &link; });
    if (!std::exchange(slot, &link)) link.arm(); // somebody may already be asleep
    return link;
}

void Engine::hold_back(std::span<const LinkEvent> events) noexcept {
    const LinkKind kind = events.front().connection->traits.kind;
    OpenLink& open = *std::find_if(links_.begin(), links_.end(),
                                   [kind](const OpenLink& each) { return each.kind == kind; });
    open.held_back = events;
    std::fill(std::remove(active_.begin(), active_.end(), open.link.get()), active_.end(), nullptr);
    upkeep_fds.mute(open.link->service_fd(), true);
    wake_upkeep_by(now() + kMemoryRetry);
    shortages_.error(
        "out of memory, so arriving messages wait with their senders; post receives and read completions, or "
        "raise the limit (ulimit -v)");
}

// Whether every link runs again.
bool Engine::retry_held_back() noexcept {
    bool all_run = true;
    for (OpenLink& open : links_) {
        if (open.held_back.empty()) continue;
        open.held_back = dispatch_while_possible(open.held_back);
        all_run &= open.held_back.empty();
        if (!open.held_back.empty()) continue;
        upkeep_fds.mute(open.link->service_fd(), false);
        activate(open);
    }
    return all_run;
}

ConnectionHandle Engine::connect(const Address& local, const Address& remote, bool to_self,
                                 const std::function<std::vector<std::byte>(LinkKind)>& greeting_on) {
    for (const OpenLink& open : links_) {
        if ((open.kind == LinkKind::self) != to_self) continue;
        if (ConnectionHandle connection = open.link->connect(local, remote, greeting_on(open.kind))) {
            activate(open);
            if (standby_parked) standby_event.signal();
            return connection;
        }
    }
    return nullptr;
}

ConnectionHandle Engine::accept(std::unique_ptr<Request> request, Bytes greeting) {
    for (const OpenLink& open : links_) {
        if (open.kind != request->kind()) continue;
        timer_event_.signal(); // once the lock is free, the service thread collects what the link has to say
        return activate(open).accept(std::move(request), greeting);
    }
    fail(FI_EINVAL,
         "the request came by a link that this domain lacks; open the domain from the request's fi_info");
}

void Engine::follow_up() noexcept {
    flush_listed_peers();
    if (!std::exchange(copy_is_waiting_, false)) return;
    take_batches();
    flush_peers();
}

bool Engine::prepare_to_sleep() noexcept {
    for (Link* const* link = active_.data(); *link; ++link) (*link)->arm();
    for (const OpenLink& open : links_) {
        if (!open.held_back.empty()) open.link->arm(); // or its descriptor would stay readable
    }
    return !progress();
}

bool Engine::settle() noexcept {
    for (int round = 0; round < 4; ++round) {
        poll();
        if (prepare_to_sleep()) return true;
    }
    return false;
}

Engine::WaitEnd Engine::wait(Wakeup& wakeup, TimePoint deadline, const Uncancellable& uncancellable,
                             const std::function<bool()>& ready) {
    struct Sleeper {
        // Only a thread that was cancelled in its sleep leaves that way.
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

void Engine::nap(TimePoint until, const std::function<bool()>& ready) {
    {
        const BiasedLock::AnyThread held(lock);
        int batches = 0;
        while (batches < kBatchesPerVisit && progress()) ++batches;
        if (ready() || batches > 0) return;
    }
    wait_readable(-1, until);
}

void Engine::set_timer(Peer& peer, TimePoint due) noexcept {
    peer.timer.set(due);
    wake_upkeep_by(due);
}

void Engine::linger(std::list<Lingering> endpoints) noexcept {
    lingering.splice(lingering.end(), endpoints);
    wake_upkeep_by(now() + kLingeringInterval);
}

void Engine::wake_upkeep_by(TimePoint due) noexcept {
    if (due >= next_upkeep_) return;
    next_upkeep_ = due;
    timer_event_.signal();
}

void Engine::sweep(TimePoint now) noexcept {
    next_sweep_ = now + std::clamp<Duration>(settings.peer_timeout / 4, 10ms, 1s);
    age_in_seconds_ = (now - opened_) / 1s;
    bool freed_much = operations.trim();
    for (Endpoint& endpoint : endpoints) {
        look_after_peers(endpoint);
        freed_much |= review_unexpected(endpoint);
        for (CompletionQueue* queue : {endpoint.transmit_queue, endpoint.receive_queue})
            freed_much |= queue && queue->trim();
    }
    if (freed_much) malloc_trim(0); // the allocator keeps small blocks otherwise
}

TimePoint Engine::keep_up(TimePoint now) noexcept {
    next_upkeep_ = now; // no bell for the timers set below
    timer_event_.clear();
    const bool has_memory = retry_held_back();
    TimePoint next = kNever;
    for (const OpenLink& open : links_) {
        if (open.held_back.empty()) next = std::min(next, open.link->service(now));
    }

    // What the links already know comes first: a request may be the successor of a connection that broke.
    int batches = 0;
    while (progress() && ++batches < kBatchesPerVisit) continue;
    upkeep_fds.for_each_ready([](void* endpoint) {
        if (endpoint) answer_requests(*static_cast<Endpoint*>(endpoint));
    });

    // While a link rests, its peers' answers are not seen, so no deadline runs.
    while (Peer* peer = has_memory ? timers.due(now) : nullptr) {
        peer->timer.set(kNever);
        on_timer(*peer, now);
    }
    if (now >= next_lingering_) {
        advance_lingering(*this);
        next_lingering_ = now + kLingeringInterval;
    }
    if (now >= next_sweep_) sweep(now);
    progress();
    if (standby_parked) standby_event.signal();

    if (has_memory) next = std::min(next, timers.next_due());
    if (!lingering.empty()) next = std::min(next, next_lingering_);
    for (const OpenLink& open : links_) {
        if (!open.held_back.empty()) next = std::min(next, now + kMemoryRetry);
    }
    return next_upkeep_ = std::min(next, next_sweep_);
}

void Engine::report(Statistics& statistics) const {
    for (const OpenLink& open : links_) open.link->report(statistics);
}

} // namespace ibx
