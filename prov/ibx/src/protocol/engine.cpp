#include "protocol/engine.h"

#include <algorithm>

#include "link/self_link.h"
#include "protocol/connections.h"
#include "protocol/outbox.h"
#include "support/failure.h"

namespace ibx {
namespace {

using namespace std::chrono_literals;

constexpr int kPollsBeforeSleep = 256;
constexpr int kBatchesPerVisit = 64; // bounds how long the service thread keeps the application out

} // namespace

std::vector<Engine::OpenLink> Engine::open_links(const Options& options) {
    std::vector<OpenLink> links;
    links.push_back({LinkKind::self, open_self_link()});
    for (const auto [kind, driver] : drivers_for(options.port, options.settings)) {
        links.push_back({kind, driver->open(options.port, options.settings)});
    }
    return links;
}

Engine::Engine(const Options& options)
    : links_(open_links(options)),
      lock(options.serialised),
      regions(options.key_mode, cache()),
      port(options.port),
      settings(options.settings) {
    upkeep_fds.add(timer_bell_.fd());
    for (const OpenLink& open : links_) {
        wake_fds_.push_back(open.link->wake_fd());
        if (open.link->service_fd() >= 0) upkeep_fds.add(open.link->service_fd());
    }
}

Link& Engine::activate(Link& link) {
    Link*& slot =
        *std::find_if(active_.begin(), active_.end(), [&](Link* other) { return !other || other == &link; });
    if (!std::exchange(slot, &link)) link.arm(); // somebody may already be asleep
    return link;
}

ConnectionHandle Engine::connect(const Address& local, const Address& remote, bool to_self, Bytes greeting) {
    for (const OpenLink& open : links_) {
        if ((open.kind == LinkKind::self) != to_self) continue;
        if (ConnectionHandle connection = open.link->connect(local, remote, greeting)) {
            activate(*open.link);
            if (standby_parked) standby_bell.ring();
            return connection;
        }
    }
    return nullptr;
}

ConnectionHandle Engine::accept(std::unique_ptr<Request> request, Bytes greeting) {
    for (const OpenLink& open : links_) {
        if (open.kind != request->kind()) continue;
        timer_bell_.ring(); // once the lock is free, the service thread collects what the link has to say
        return activate(*open.link).accept(std::move(request), greeting);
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
    return !progress();
}

bool Engine::settle() noexcept {
    for (int round = 0; round < 4; ++round) {
        poll();
        if (prepare_to_sleep()) return true;
    }
    return false;
}

bool Engine::wait(Wakeup& wakeup, TimePoint deadline, const std::function<bool()>& ready) {
    std::optional<Wakeup::Ticket> ticket;
    for (;;) {
        if (ticket) wait_readable(wakeup.fd(), deadline);
        const BiasedLock::Owner held(lock);
        if (ticket) wakeup.wake(*std::exchange(ticket, std::nullopt));
        for (int polls = 0; polls < kPollsBeforeSleep; ++polls) {
            poll();
            if (ready()) return true;
            if (polls == 0 && now() >= deadline) return false;
        }
        if (prepare_to_sleep() && !ready()) ticket = wakeup.fall_asleep();
    }
}

void Engine::nap(TimePoint until, const std::function<bool()>& ready) {
    {
        const BiasedLock::Visitor held(lock);
        int batches = 0;
        while (batches < kBatchesPerVisit && progress()) ++batches;
        if (ready() || batches > 0) return;
    }
    wait_readable(-1, until);
}

void Engine::set_timer(Peer& peer, TimePoint due) noexcept {
    peer.due = due;
    timed_.remove(peer);
    if (due == kNever) return;
    timed_.push_back(peer);
    if (due >= next_upkeep_) return;
    next_upkeep_ = due;
    timer_bell_.ring();
}

void Engine::sweep(TimePoint now) noexcept {
    next_sweep_ = now + std::clamp<Duration>(settings.peer_timeout / 4, 10ms, 1s);
    age_in_seconds_ = (now - opened_) / 1s;
    for (Endpoint& endpoint : endpoints) look_after_peers(endpoint);
}

TimePoint Engine::keep_up(TimePoint now) noexcept {
    next_upkeep_ = now; // no bell for the timers set below
    timer_bell_.clear();
    TimePoint next = kNever;
    for (const OpenLink& open : links_) next = std::min(next, open.link->service(now));

    // What the links already know comes first: a request may be the successor of a connection that broke.
    int batches = 0;
    while (progress() && ++batches < kBatchesPerVisit) continue;
    for (Endpoint& endpoint : endpoints) answer_requests(endpoint);

    List<Peer, TimerTag> expired;
    for (Peer& peer : timed_) {
        if (peer.due > now) continue;
        timed_.remove(peer);
        expired.push_back(peer);
    }
    while (!expired.empty()) on_timer(expired.pop_front(), now);
    if (now >= next_sweep_) sweep(now);
    progress();
    if (standby_parked) standby_bell.ring();

    for (const Peer& peer : timed_) next = std::min(next, peer.due);
    return next_upkeep_ = std::min(next, next_sweep_);
}

void Engine::report(Statistics& statistics) const {
    for (const OpenLink& open : links_) open.link->report(statistics);
}

} // namespace ibx
