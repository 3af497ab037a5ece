#include "worker/worker_pool.h"

#include <sys/resource.h>
#include <unistd.h>

#include "memory/memlock.h"
#include "support/log.h"
#include "support/threads/cancellation.h"
#include "worker/closing.h"

namespace ibx {
namespace {

constexpr unsigned kPollsBeforeSleep = 256;
constexpr size_t kUsualMostWorkers = 16;
constexpr size_t kMemlockPerWorker = size_t{128} << 20; // its pools can grow to a third of that
constexpr size_t kFilesPerWorker = 256; // it takes about 13, and the rest are for peers and the application

size_t most_workers(const Domain& domain) {
    if (domain.settings.workers) return *domain.settings.workers;
    // Not the CPUs of the calling thread, which may have been bound to one like each of its fellows.
    size_t most = std::min<size_t>(sysconf(_SC_NPROCESSORS_ONLN), kUsualMostWorkers);
    if (rlimit files{}; getrlimit(RLIMIT_NOFILE, &files) == 0)
        most = std::min<size_t>(most, files.rlim_cur / kFilesPerWorker);
    if (std::ranges::any_of(domain.devices, [](const Device& device) { return device.cache != nullptr; }))
        most = std::min(most, memlock_limit().value_or(SIZE_MAX) / kMemlockPerWorker);
    return std::max<size_t>(most, 1);
}

// Each queue and counter of the team wakes its sleepers for any of the team's links.
void watch_links_of_team(Worker& worker) {
    const std::vector<int> fds = worker.wake_fds();
    worker.for_team([&](const Worker& member) {
        for (const Endpoint& endpoint : member.endpoints)
            endpoint.reporter.for_each_wakeup([&](Wakeup& wakeup) { wakeup.watch(fds); });
    });
}

} // namespace

Resident::Resident(WorkerPool& its_pool) : worker(&its_pool.first()), pool(its_pool) {}

Resident::~Resident() {
    if (settled_) --worker->residents;
}

Resident::WaitEnd Resident::wait(Wakeup& wakeup, TimePoint deadline, const Uncancellable& uncancellable,
                                 const std::function<bool(bool)>& ready) const {
    struct Sleeper {
        // It is still asleep here only if the thread was cancelled.
        ~Sleeper() {
            if (!asleep) return;
            const Turn turn(resident);
            const BiasedLock::AnyThread held(resident.worker->lock);
            wakeup.wake(ticket);
        }
        const Resident& resident;
        Wakeup& wakeup;
        Wakeup::Ticket ticket = 0;
        bool asleep = false;
    } sleeper{*this, wakeup};

    bool signalled = false;
    const auto poll_once = [&](unsigned polls) -> std::optional<WaitEnd> {
        const Turn turn(*this);
        const BiasedLock::Owner held(worker->lock);
        if (std::exchange(sleeper.asleep, false)) wakeup.wake(sleeper.ticket);
        worker->for_team([](Worker& member) { member.poll(); });
        if (ready(false)) return WaitEnd::ready;
        if (signalled) return WaitEnd::signal;
        if (polls == 0 && now() >= deadline) return WaitEnd::deadline;
        if (polls + 1 < kPollsBeforeSleep || !worker->prepare_team_to_sleep()) return std::nullopt;
        if (ready(true)) return WaitEnd::ready;
        sleeper.ticket = wakeup.fall_asleep();
        sleeper.asleep = true;
        return std::nullopt;
    };
    for (;;) {
        for (unsigned polls = 0; polls < kPollsBeforeSleep; ++polls) {
            const std::optional<WaitEnd> end = poll_once(polls);
            pool.after_poll(likely_worker());
            if (end) return *end;
        }
        if (sleeper.asleep) pool.before_sleep(likely_worker());
        signalled = uncancellable.allow([&] {
            pthread_testcancel(); // for when the links were too busy for it to sleep
            return sleeper.asleep && !wait_readable(wakeup.fd(), deadline);
        });
    }
}

Turn::Turn(const Resident& resident) noexcept {
    if (resident.pool.serialised) return;
    for (const Worker* entered = nullptr; entered != &resident.likely_worker();) {
        Worker& worker = resident.likely_worker();
        held_.emplace(worker.turnstile);
        entered = &worker;
    }
}

WorkerPool::Member::Member(const WorkerPool& pool)
    : worker(pool.domain_, true), upkeep(worker, pool.adapter_), standby(worker, pool.progress_interval_) {}

WorkerPool::WorkerPool(Domain& domain, bool is_serialised, const Locality& adapter,
                       Duration progress_interval)
    : serialised(is_serialised),
      domain_(domain),
      adapter_(adapter),
      progress_interval_(progress_interval),
      most_(serialised ? 1 : most_workers(domain)),
      members_{std::make_unique<Member>(*this)} {}

void WorkerPool::wait_for_lingering() noexcept {
    for (const auto& member : members()) ibx::wait_for_lingering(member->worker);
}

void WorkerPool::place(const std::function<std::vector<Resident*>()>& bindings,
                       const std::function<void(Worker&)>& use) {
    if (serialised) return with_workers_stopped(domain_, [&] { use(first()); });

    // Whatever has not settled is on the first worker, so this keeps its users out while it moves.
    const Turnstile::Held placing(first().turnstile);
    std::vector<Resident*> bound;
    with_workers_stopped(domain_, [&] { bound = bindings(); });
    Worker& chosen = choose(bound);
    with_workers_stopped(domain_, [&] {
        for (Resident* resident : bindings()) settle(*resident, chosen);
        if (chosen.has_teammates()) watch_links_of_team(chosen);
        use(chosen);
    });
}

void WorkerPool::settle_on_first(Resident& resident) {
    if (serialised) return;
    const Turnstile::Held placing(first().turnstile);
    settle(resident, first());
}

Worker& WorkerPool::choose(std::span<Resident* const> bindings) {
    if (bindings.empty()) return first();
    for (const Resident* resident : bindings) {
        if (resident->settled_) return *resident->worker;
    }
    const auto load = [](const auto& member) {
        return std::pair(member->worker.residents.load(), member->worker.has_teammates());
    };
    Worker& idlest = (*std::ranges::min_element(members(), {}, load))->worker;
    Worker* fresh = idlest.residents > 0 || idlest.has_teammates() ? open_another() : nullptr;
    return fresh ? *fresh : idlest;
}

Worker* WorkerPool::open_another() noexcept try {
    if (count_ == most_) return nullptr;
    std::unique_ptr<Member>& member = members_[count_];
    member = std::make_unique<Member>(*this);
    ++count_;
    return &member->worker;
} catch (const std::exception& caught) {
    most_ = count_;
    log::warning("cannot open a further worker, so the domain's threads share ", most_, ": ", caught.what());
    return nullptr;
}

void WorkerPool::settle(Resident& resident, Worker& worker) noexcept {
    if (std::exchange(resident.settled_, true)) return worker.team_up_with(*resident.worker);
    resident.move_to(worker);
    ++worker.residents;
}

void WorkerPool::look_around(const Worker& polled, bool adopts) noexcept {
    if (domain_.fork_mark.inherited()) return;
    for (const auto& member : members()) {
        Worker& other = member->worker;
        if (&other == &polled) continue;
        const bool is_ours = !other.turnstile.is_used_elsewhere() || (adopts && other.is_left_to_standby());
        if (!is_ours) continue;
        const Turnstile::Held turn(other.turnstile, std::try_to_lock);
        if (!turn) continue;
        const BiasedLock::Owner held(other.lock);
        other.poll();
    }
}

void WorkerPool::before_sleep(std::span<const Worker* const> watched) noexcept {
    for (const auto& member : members()) {
        Worker& other = member->worker;
        const auto covers_it = [&](const Worker* each) { return other.lock.is_one_with(each->lock); };
        if (std::ranges::none_of(watched, covers_it) && !other.turnstile.is_used_elsewhere())
            other.leave_to_standby();
    }
}

} // namespace ibx
