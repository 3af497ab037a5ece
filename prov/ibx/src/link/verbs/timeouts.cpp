#include "link/verbs/timeouts.h"

#include <algorithm>

namespace ibx::verbs {
namespace {

constexpr Duration kShortestSweep = std::chrono::milliseconds(1);
constexpr Duration kLongestSweep = std::chrono::seconds(1);

// The longest wait whose tries fit. Hardware may take twice as long as it is told, and the kernel's timers,
// which Soft-RoCE uses, an eighth longer.
uint8_t ack_timeout_within(Duration limit, bool soft_roce) {
    const Duration longest_wait = (soft_roce ? limit * 4 / 5 : limit / 2) / (Timeouts::kRetries + 1);
    uint8_t code = 31;
    while (code > 8 && Duration(int64_t{4096} << code) > longest_wait) --code;
    return code;
}

} // namespace

Timeouts::Timeouts(const Adapter& adapter, Duration peer_timeout) {
    const Duration tenth = peer_timeout / 10;
    if (adapter.is_iwarp()) {
        sweep = std::max(tenth, kShortestSweep);
        silent_sweeps = 7; // after one sweep to post the READ, and one that sees older completions
        return;
    }
    sweep = std::clamp(tenth / 2, kShortestSweep, kLongestSweep);
    silent_sweeps = std::max<int64_t>(tenth / sweep - 1, 1); // after the one that sees the last progress
    ack_timeout = ack_timeout_within(peer_timeout - tenth, adapter.is_soft_roce());
}

} // namespace ibx::verbs
