#include "support/runtime.h"

#include <poll.h>
#include <sys/random.h>

#include <algorithm>

#include "support/threads/cancellation.h"
#include "support/threads/thread.h"

namespace ibx {

TimePoint now() noexcept { return std::chrono::steady_clock::now(); }

uint64_t random_bits() noexcept {
    const Uncancellable uncancellable;
    uint64_t bits = 0;
    while (getrandom(&bits, sizeof bits, 0) < 0 && errno == EINTR) continue;
    return bits;
}

void run_in_background(int fd, std::function<TimePoint()> step) {
    start_thread("ibx service", [fd, step = std::move(step)] {
        for (;;) wait_readable(fd, step());
    });
}

bool wait_readable(int fd, TimePoint deadline) {
    const long left = std::max(deadline - now(), Duration::zero()).count();
    const timespec timeout{left / 1'000'000'000, left % 1'000'000'000};
    pollfd interest{.fd = fd, .events = POLLIN};
    return ppoll(&interest, 1, deadline == kNever ? nullptr : &timeout, nullptr) >= 0 || errno != EINTR;
}

} // namespace ibx
