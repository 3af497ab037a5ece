#include "sim/world.h"

#include <pthread.h>

#include <cstdio>
#include <cstdlib>
#include <utility>

namespace ibx::sim {
namespace {

constexpr uint64_t kStepsPerDelay = 16;
constexpr unsigned kPauseMicroseconds = 1000;
constexpr int kPausesForAcknowledgement = 20'000;

pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
thread_local bool inside = false;
thread_local bool in_point_hook = false;

// Another thread may hold the lock when the process forks.
[[maybe_unused]] const int kForkHandler =
    pthread_atfork(nullptr, nullptr, [] { pthread_mutex_init(&lock, nullptr); });

std::vector<Actor*>& awake_actors() { return immortal<std::vector<Actor*>>(); }

} // namespace

World& world() { return immortal<World>(); }

bool is_inside() { return inside; }

Call::Call() {
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state_);
    pthread_mutex_lock(&lock);
    inside = true;
}

Call::~Call() {
    const int error = errno;
    while (!world().config.stepped && Actor::step_any()) {
    }
    inside = false;
    pthread_mutex_unlock(&lock);
    pthread_setcancelstate(cancel_state_, nullptr);
    errno = error;
}

void let_others_run() {
    pthread_mutex_unlock(&lock);
    usleep(kPauseMicroseconds);
    pthread_mutex_lock(&lock);
}

void wait_in_teardown() {
    World& state = world();
    if (state.teardowns_to_hold == 0) return;
    --state.teardowns_to_hold;
    ++state.held_teardowns;
    while (state.holding_teardowns) let_others_run();
    --state.held_teardowns;
}

Actor::~Actor() { sleep(); }

void Actor::wake() {
    if (awake_at_) return;
    awake_at_ = awake_actors().size();
    awake_actors().push_back(this);
}

void Actor::sleep() {
    if (!awake_at_) return;
    auto& actors = awake_actors();
    actors[*awake_at_] = actors.back();
    actors.back()->awake_at_ = awake_at_;
    actors.pop_back();
    awake_at_.reset();
}

bool Actor::step_any() {
    const Config& config = world().config;
    for (auto& actors = awake_actors(); !actors.empty();) {
        Actor& actor = *actors[config.stepped ? random_below(actors.size()) : actors.size() - 1];
        if (config.stepped && actor.delay_ > 0) {
            --actor.delay_;
            return true;
        }
        if (actor.step()) {
            if (config.stepped && random_below(kStepsPerDelay) == 0) {
                actor.delay_ = random_below(config.longest_delay + 1);
            }
            return true;
        }
        actor.sleep();
    }
    return false;
}

// SplitMix64, which gives the same numbers with every standard library.
uint64_t random_below(uint64_t bound) {
    uint64_t bits = world().random_state += 0x9e3779b97f4a7c15;
    bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
    return (bits ^ (bits >> 31)) % bound;
}

void violation(std::string_view rule, const std::string& explanation) {
    const std::string text = std::string(rule) + ": " + explanation;
    if (!world().config.collect_violations) {
        std::fprintf(stderr, "simulated adapter: broken rule %s\n", text.c_str());
        std::abort();
    }
    world().violations.push_back(text);
}

bool fault_strikes(std::string_view call) {
    World& state = world();
    if (state.calls_until_failure == 0) return false;
    if (!state.call_to_fail.empty() && state.call_to_fail != call) return false;
    if (--state.calls_until_failure > 0) return false;
    state.failed_call = call;
    return true;
}

void reach(Point point) {
    if (in_point_hook) return;
    std::function<void(Point)> hook;
    {
        const Call call;
        hook = world().point_hook;
    }
    if (!hook) return;
    const int error = errno;
    in_point_hook = true;
    hook(point);
    in_point_hook = false;
    errno = error;
}

void FetchedEvents::add() {
    ++count_;
    fetcher_ = std::this_thread::get_id();
}

void FetchedEvents::acknowledge(unsigned count) {
    if (count > count_) violation("event-acknowledgement", "more events acknowledged than fetched");
    count_ -= std::min(count, count_);
}

void FetchedEvents::await(std::string_view call) const {
    const auto self = std::this_thread::get_id();
    for (int pauses = 0; count_ > 0 && fetcher_ != self && pauses < kPausesForAcknowledgement; ++pauses) {
        let_others_run();
    }
    if (count_ == 0) return;
    violation("event-acknowledgement",
              std::string(call) + " would block for ever on an unacknowledged event");
}

} // namespace ibx::sim
