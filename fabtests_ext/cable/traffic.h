// Checked traffic both ways between the two hosts, which goes on while a test breaks things under it.
#pragma once

#include "cable/host.h"

#include <array>

namespace ibx::test {

// Both hosts make the same calls. Any error entry, and any byte that is wrong or arrives twice, fails.
class Traffic {
public:
    enum class Kind { kMessagesAndAtomics, kWrites };
    // One of each in every round: inline, several packets, and long enough to be striped.
    static constexpr size_t kSizes[] = {8, 6000, 512 * kKiB};
    static constexpr size_t kRoundBytes = kSizes[0] + kSizes[1] + kSizes[2];

    Traffic(Side& side, Kind kind);

    void run(uint64_t rounds);
    // Runs until done() has held on both hosts.
    void run_until(const char* what, const std::function<bool()>& done);
    // Runs while another thread carries out the action, which so falls among operations in flight.
    void run_during(const std::function<void()>& action);

    [[nodiscard]] uint64_t rounds() const { return round_; }
    // Prints how long the slowest round took since the last call.
    void report_pause(const char* when);

private:
    bool step(bool done);
    void move_messages(Buffer sink);
    void move_writes(Remote target);
    void take_ticket();
    bool agree(bool done);
    [[nodiscard]] uint64_t seed_of(int host) const { return 2 * round_ + host; }

    Side& side_;
    Kind kind_;
    uint64_t round_ = 0;
    Clock::duration longest_{};
    Bytes source_ = Bytes(kRoundBytes);
    // Rounds take turns, so that one sink always lies blank and shows a write that comes again.
    std::array<Bytes, 2> sinks_ = {blank(kRoundBytes), blank(kRoundBytes)};
    Bytes counter_ = Bytes(sizeof(uint64_t));
    std::array<Region, 3> regions_;
    std::array<Remote, 2> their_sinks_;
    Remote their_counter_;
};

} // namespace ibx::test
