#include "simulation/virtual_time.h"

#include <poll.h>

#include <cstdio>
#include <cstdlib>
#include <random>

#include "sim/control.h"
#include "support/runtime.h"

namespace ibx {
namespace {

constexpr TimePoint kStart{std::chrono::hours(1)};
constexpr Duration kLongestSleep = std::chrono::minutes(10);

TimePoint virtual_now = kStart;
TimePoint service_due = kNever;
std::function<TimePoint()> background; // one step of the service thread
int background_fd = -1;
std::mt19937_64 generator;

bool is_readable(int fd) {
    pollfd interest{.fd = fd, .events = POLLIN};
    return poll(&interest, 1, 0) > 0;
}

} // namespace

TimePoint now() noexcept { return virtual_now; }

uint64_t random_bits() noexcept { return generator(); }

void run_in_background(int fd, std::function<TimePoint()> step) {
    background_fd = fd;
    background = std::move(step);
}

bool wait_readable(int fd, TimePoint deadline) {
    if (simulation::sleep_on(fd, std::min(deadline - now(), kLongestSleep)) || deadline != kNever)
        return true;
    std::fputs("simulation: a wait with no deadline was never woken\n", stderr);
    std::abort();
}

namespace simulation {

void restart_time(uint64_t seed) {
    virtual_now = service_due = kStart;
    generator.seed(seed);
}

Span elapsed() { return virtual_now - kStart; }

bool serve() {
    if (!background || (service_due > virtual_now && !is_readable(background_fd))) return false;
    service_due = background();
    return true;
}

bool run_pending() {
    bool anything = sim::settle();
    for (; serve(); anything = true) sim::settle();
    return anything;
}

void skip_ahead(Span most) {
    const TimePoint latest = virtual_now + std::min(most, sim::time_to_next_timer());
    const Span span = std::clamp(background ? service_due : kNever, virtual_now, latest) - virtual_now;
    virtual_now += span;
    sim::pass_time(span);
}

void pass(Span span) { sleep_on(-1, span); }

bool sleep_on(int fd, Span most) {
    const TimePoint end = virtual_now + most;
    for (;;) {
        run_pending();
        if (fd >= 0 && is_readable(fd)) return true;
        if (virtual_now >= end) return false;
        skip_ahead(end - virtual_now);
    }
}

} // namespace simulation
} // namespace ibx
