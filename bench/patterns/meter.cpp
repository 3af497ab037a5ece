#include "patterns/meter.h"

#include <sched.h>
#include <valgrind/callgrind.h>

#include <cstdio>
#include <thread>

#include "harness/wait.h"

namespace ibx::growth {
namespace {

using namespace std::chrono_literals;
using test::Clock;

constexpr unsigned kPollsWithoutPause = 4;

// Each is a system call that is not the provider's.
size_t pauses = 0;
// callgrind numbers its files.
size_t dumps = 0;

} // namespace

void measure(const std::function<void()>& work, const char* phase) {
    pauses = 0;
    CALLGRIND_DUMP_STATS; // Zeroing would leave the counts of system calls.
    ++dumps;
    const auto start = Clock::now();
    work();
    const std::chrono::duration<double> taken = Clock::now() - start;
    CALLGRIND_DUMP_STATS;
    std::printf("{\"phase\": \"%s\", \"seconds\": %.9f, \"pauses\": %zu, \"dump\": %zu}\n", phase,
                taken.count(), pauses, ++dumps);
}

void await(const char* what, const std::function<bool()>& done, test::Where where) {
    for (unsigned polls = 0; polls < kPollsWithoutPause; ++polls)
        if (done()) return;
    const auto start = Clock::now();
    do {
        const auto waited = Clock::now() - start;
        if (waited > test::kPatience) test::fail(std::string("timed out waiting until ") + what, where);
        ++pauses;
        // Spinning would count how busy the machine is. These sleeps add only the logarithm of that.
        if (RUNNING_ON_VALGRIND)
            std::this_thread::sleep_for(50us + waited);
        else
            sched_yield();
    } while (!done());
}

} // namespace ibx::growth
