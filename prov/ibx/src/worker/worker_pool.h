#pragma once

#include "worker/background.h"

// A domain's workers, and which of them each endpoint, queue and counter lives on.
namespace ibx {

class Uncancellable;
class WorkerPool;

// An object that a worker's lock guards. It waits on the domain's first worker until an endpoint that uses it
// is enabled, and then settles on that endpoint's for good.
class Resident {
public:
    explicit Resident(WorkerPool& its_pool);
    Resident(const Resident&) = delete;
    ~Resident();

    // For a thread that has no Turn, so it may be out of date at once.
    Worker& likely_worker() const { return *__atomic_load_n(&worker, __ATOMIC_ACQUIRE); }

    // Only WorkerPool::place() and its `use` may call this.
    void move_to(Worker& other) { __atomic_store_n(&worker, &other, __ATOMIC_RELEASE); }

    // Polls, and sleeps on `wakeup`, until ready() holds. Call it with no lock; ready() runs with it, and is
    // told when the thread will sleep unless it holds. While it sleeps, the thread may be cancelled if it
    // could before `uncancellable`.
    enum class WaitEnd { ready, deadline, signal };
    WaitEnd wait(Wakeup& wakeup, TimePoint deadline, const Uncancellable& uncancellable,
                 const std::function<bool(bool last_look)>& ready) const;

    Worker* worker; // it stays the same during a Turn
    WorkerPool& pool;

private:
    friend class WorkerPool;
    bool settled_ = false;
};

// The calling thread's turn as the owner of a resident's worker. Under FI_THREAD_DOMAIN it always has that.
class Turn {
public:
    explicit Turn(const Resident& resident) noexcept;

private:
    std::optional<Turnstile::Held> held_;
};

class WorkerPool {
public:
    // `serialised`: the application promises one thread at a time, so one worker is enough. Throws Failure.
    WorkerPool(Domain& domain, bool serialised, const Locality& adapter, Duration progress_interval);

    Worker& first() const { return members_.front()->worker; }
    void wait_for_lingering() noexcept;

    // Gives `use` the worker for an endpoint, with all workers stopped and with the objects that `bindings`
    // lists settled there. So they are while `bindings` runs. The caller has no lock and no Turn.
    void place(const std::function<std::vector<Resident*>()>& bindings,
               const std::function<void(Worker&)>& use);
    // For an object that cannot move.
    void settle_on_first(Resident& resident);

    // Call it with no lock, after a poll. Now and then it polls the workers that no other thread is using, so
    // that a program with one thread has the whole domain progressed.
    [[gnu::always_inline]] void after_poll(Worker& polled) noexcept {
        const uint32_t polls = polled.polls.load(std::memory_order_relaxed) + 1;
        polled.polls.store(polls, std::memory_order_relaxed);
        if (polls % kPollsPerLookAround == 0) look_around(polled, polls % kPollsPerAdoption == 0);
    }
    // The thread is about to sleep on those workers' links, so the service thread takes over the others that
    // it was polling.
    void before_sleep(std::span<const Worker* const> watched) noexcept;
    void before_sleep(const Worker& watched) noexcept { before_sleep(std::array{&watched}); }

    const bool serialised;

private:
    static constexpr uint32_t kPollsPerLookAround = 8;
    static constexpr uint32_t kPollsPerAdoption = 1024;

    struct Member {
        explicit Member(const WorkerPool& pool);

        Worker worker;
        Upkeep upkeep;
        Standby standby;
    };

    std::span<const std::unique_ptr<Member>> members() const {
        return std::span(members_).first(count_.load(std::memory_order_acquire));
    }
    Worker& choose(std::span<Resident* const> bindings);
    Worker* open_another() noexcept;
    void settle(Resident& resident, Worker& worker) noexcept;
    void look_around(const Worker& polled, bool adopts) noexcept;

    Domain& domain_;
    const Locality adapter_;
    const Duration progress_interval_;
    size_t most_; // like each resident's settled_, guarded by the first worker's turnstile
    // Workers stay until the domain closes, so a thread may use one that it has found with no lock.
    std::array<std::unique_ptr<Member>, kMostWorkers> members_;
    std::atomic<size_t> count_ = 1;
};

} // namespace ibx
