#pragma once

#include <atomic>
#include <chrono>

// The slow side of a lock whose fast side has no fence. The fast side sets its flag and then reads the slow
// side's. The slow side sets its own, fences all threads, and waits for the fast side's to clear.
namespace ibx {

// False if the kernel or a sandbox refuses. Call it before the first fence.
bool can_fence_all_threads() noexcept;
void fence_all_threads() noexcept;

// The slow side sleeps in short spells, since the fast side clears its flag with a plain store. But a fast
// side that comes back and finds itself barred can end the spell. On a shared core that is the usual case.
class Spell {
public:
    void sleep() noexcept;
    void end() noexcept;

private:
    std::atomic<uint32_t> is_asleep_ = 0;
};

// False if the deadline came first.
bool wait_until_clear(
    const std::atomic<bool>& flag, Spell& spell,
    std::chrono::steady_clock::time_point deadline = std::chrono::steady_clock::time_point::max()) noexcept;
inline void wait_until_clear(const std::atomic<bool>& flag) noexcept {
    Spell unheard;
    wait_until_clear(flag, unheard);
}

} // namespace ibx
