#include "worker/worker.h"

namespace ibx {
namespace {

constexpr int kBatchesToCatchUp = 64;

static_assert(kMostWorkers <= BiasedLock::Several::kMost);

} // namespace

Worker::Worker(Domain& its_domain, bool serialised)
    : domain(its_domain), links(domain.devices, upkeep_fds), lock(serialised) {
    upkeep_fds.add(scheduler.upkeep_event.fd());
    OpenWorkers& open = per_process<OpenWorkers>();
    const std::scoped_lock lists(open.mutex, domain.control);
    open.entries.push_back(*this);
    scheduler.last_tenancy = number = domain.workers_opened++;
    domain.workers.push_back(*this);
}

Worker::~Worker() {
    const std::scoped_lock lists(per_process<OpenWorkers>().mutex, domain.control);
    Hook<InProcess>::unlink();
    Hook<>::unlink();
}

std::shared_ptr<Endpoint> Worker::open_endpoint(bool is_msg, const AuthKey& key) {
    const WorkerParts parts{operations, scheduler, links, domain.regions, domain.port(), domain.settings};
    auto endpoint = std::make_shared<Endpoint>(*this, parts, is_msg, key);
    endpoints.push_back(*endpoint);
    return endpoint;
}

void Worker::follow_up() noexcept {
    flush_listed_peers(scheduler);
    if (!std::exchange(scheduler.copy_is_waiting, false)) return;
    take_batches();
    flush_peers(scheduler);
}

bool Worker::catch_up() noexcept {
    int batches = 0;
    while (batches < kBatchesToCatchUp && progress()) ++batches;
    return batches > 0;
}

bool Worker::prepare_to_sleep() noexcept {
    links.arm();
    return !progress();
}

void Worker::leave_to_standby() noexcept {
    polled_.store(false, std::memory_order_relaxed);
    if (!scheduler.standby_parked && !left_.exchange(true)) scheduler.standby_event.signal();
}

void Worker::team_up_with(Worker& other) noexcept {
    if (lock.is_one_with(other.lock)) return;
    std::swap(next_in_team_, other.next_in_team_);
    // Workers are destroyed from the last to the first, so only the eldest's mutex outlives them all.
    Worker* eldest = this;
    for_team([&](Worker& member) {
        if (member.number < eldest->number) eldest = &member;
    });
    for_team([&](Worker& member) { member.lock.join(eldest->lock); });
    has_teammates_ = other.has_teammates_ = true;
}

void Worker::poll_teammates() noexcept {
    for (Worker* member = next_in_team_; member != this; member = member->next_in_team_) member->poll();
}

bool Worker::prepare_team_to_sleep() noexcept {
    bool quiet = true;
    for_team([&](Worker& member) { quiet &= member.prepare_to_sleep(); });
    return quiet;
}

std::vector<int> Worker::wake_fds() {
    std::vector<int> fds;
    for_team(
        [&](const Worker& member) { std::ranges::copy(member.links.wake_fds(), std::back_inserter(fds)); });
    return fds;
}

bool Worker::settle() noexcept {
    for (int round = 0; round < 4; ++round) {
        for_team([](Worker& member) { member.poll(); });
        if (prepare_team_to_sleep()) return true;
    }
    return false;
}

void with_workers_stopped(Domain& domain, const std::function<void()>& change) {
    domain.fork_mark.refuse_if_inherited();
    const std::lock_guard control(domain.control);
    BiasedLock::Several held;
    for (Worker& worker : domain.workers) held.add(worker.lock);
    held.wait_for_owners();
    change();
}

} // namespace ibx
