#pragma once

#include <chrono>
#include <cstdint>
#include <functional>

// The clock, randomness, sleeping and the background thread: all that makes one run differ from the next. The
// simulation links its own definitions, so that its runs repeat exactly.
namespace ibx {

using Duration = std::chrono::nanoseconds;
using TimePoint = std::chrono::time_point<std::chrono::steady_clock, Duration>;
constexpr TimePoint kNever = TimePoint::max();

// For a timed lock. GCC 12's ThreadSanitizer does not see one that is taken by the steady clock.
inline auto lock_deadline(Duration patience) { return std::chrono::system_clock::now() + patience; }

TimePoint now() noexcept;
uint64_t random_bits() noexcept;

// Calls `step` until the process ends: whenever `fd` is readable, and at the time that it last returned.
void run_in_background(int fd, std::function<TimePoint()> step);

// Sleeps until `fd` is readable or `deadline` has come. It may return sooner, and gives false if a
// signal's handler has run. pthread_cancel can end the thread here.
bool wait_readable(int fd, TimePoint deadline);

} // namespace ibx
