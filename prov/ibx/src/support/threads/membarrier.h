#pragma once

#include <atomic>
#include <chrono>

// The slow side of a lock whose fast side has no fence. The fast side sets its flag and then reads the slow
// side's. The slow side sets its own, fences all threads, and waits for the fast side's to clear.
namespace ibx {

// False if the kernel or a sandbox refuses. Call it before the first fence.
bool can_fence_all_threads() noexcept;
void fence_all_threads() noexcept;

// False if the deadline came first.
bool wait_until_clear(
    const std::atomic<bool>& flag,
    std::chrono::steady_clock::time_point deadline = std::chrono::steady_clock::time_point::max()) noexcept;

} // namespace ibx
