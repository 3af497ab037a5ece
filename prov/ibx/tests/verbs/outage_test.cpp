// Outages of the cable, by a clock of the test's own, with an adapter that retries as it was told to.
#include "simulated.h"

namespace ibx::verbs_test {
namespace {

using Outage = Simulated;
using namespace std::chrono_literals;

enum class Traffic { idle, burst, trickle };

struct Timing {
    unsigned retry_stretch;
    bool soft_roce;
    unsigned percent_ridden_out; // as docs/links-verbs.md has it
};

std::vector<Timing> timings() {
    if (sim::personality_from_environment() == sim::Personality::iwarp) return {{1, false, 60}};
    return {{1, false, 19}, {2, false, 19}, {1, true, 30}};
}

Settings with_timeout(Duration timeout) {
    Settings settings = Settings::from_environment();
    settings.peer_timeout = timeout;
    return settings;
}

class TimedPair : public Pair {
public:
    explicit TimedPair(Duration timeout)
        : Pair(with_timeout(timeout), with_timeout(timeout), port_of_adapter(1)), timeout_(timeout) {}

    void run_for(Duration span, Traffic traffic) {
        const TimePoint start = time_;
        while (traffic == Traffic::burst && send_one()) continue;
        while (time_ < start + span) {
            if (traffic == Traffic::trickle && time_ >= next_drip_) {
                send_one();
                next_drip_ = time_ + timeout_ / 25;
            }
            const TimePoint due = std::min({a.link->service(time_), b.link->service(time_), start + span});
            a.poll();
            b.poll();
            const Duration step = std::min(due - time_, timeout_ / 500);
            time_ += step;
            sim::pass_time(step);
        }
    }

    bool send_one() {
        const bool taken = left.try_send(pattern(8, sent));
        sent += taken;
        return taken;
    }

    size_t sent = 0;

private:
    const Duration timeout_;
    TimePoint time_ = now() + 1h;
    TimePoint next_drip_{};
};

// The adapter's waits are powers of two, so these timeouts lie on both sides of the steps.
void for_each_case(void (*check)(TimedPair& pair, Duration timeout, const Timing& timing, Traffic traffic)) {
    for (const Timing& timing : timings()) {
        for (const Duration timeout : {16'700ms, 16'710ms, 20'870ms, 20'880ms, 600'000ms}) {
            for (const Traffic traffic : {Traffic::idle, Traffic::burst, Traffic::trickle}) {
                SCOPED_TRACE(concat(timeout / 1ms, " ms, stretch ", timing.retry_stretch, ", Soft-RoCE ",
                                    int(timing.soft_roce), ", traffic ", int(traffic)));
                sim::reset(
                    {.adapters = 2, .retry_stretch = timing.retry_stretch, .soft_roce = timing.soft_roce});
                TimedPair pair(timeout);
                pair.run_for(timeout / 7, traffic);
                sim::set_cable(1, false);
                check(pair, timeout, timing, traffic);
            }
        }
    }
}

TEST_F(Outage, AShortOneIsRiddenOut) {
    for_each_case([](TimedPair& pair, Duration timeout, const Timing& timing, Traffic traffic) {
        pair.run_for(timeout * timing.percent_ridden_out / 100, traffic);
        sim::set_cable(1, true);
        pair.run_for(timeout / 4, Traffic::idle);
        EXPECT_TRUE(pair.send_one());
        pair.run_for(timeout / 100, Traffic::idle);
        EXPECT_EQ(pair.left->fault.reason + pair.right->fault.reason, "");
        EXPECT_EQ(pair.right.frames.size(), pair.sent);
    });
}

TEST_F(Outage, ALongOneIsNoticedWithinTheTimeout) {
    for_each_case([](TimedPair& pair, Duration timeout, const Timing&, Traffic traffic) {
        pair.run_for(timeout, traffic);
        EXPECT_EQ(pair.left->fault.code, FI_ETIMEDOUT);
        EXPECT_EQ(pair.right->fault.code, FI_ETIMEDOUT);
    });
}

TEST_F(Outage, TheTimeoutHoldsOnAnAdapterThatIgnoresIt) {
    for (const Duration timeout : {1s, 30s, 600s}) {
        for (const Traffic traffic : {Traffic::idle, Traffic::burst, Traffic::trickle}) {
            SCOPED_TRACE(concat(timeout / 1s, " s, traffic ", int(traffic)));
            sim::Config config{.adapters = 2, .retry_stretch = 1, .quirks = {.ignores_ack_timeout = true}};
            config.limits.shared_receive_queues = false;
            sim::reset(config);
            TimedPair pair(timeout);
            pair.run_for(timeout * 8 / 7, traffic);
            sim::set_cable(1, false);
            pair.run_for(timeout * 55 / 100, traffic);
            EXPECT_EQ(pair.left->fault.reason + pair.right->fault.reason, "");
            pair.run_for(timeout * 45 / 100, traffic);
            EXPECT_EQ(pair.left->fault.code, FI_ETIMEDOUT);
            EXPECT_EQ(pair.right->fault.code, FI_ETIMEDOUT);
        }
    }
}

TEST_F(Outage, ALostFrameDoesNotWaitForTheAdaptersRetry) {
    sim::reset({.adapters = 2, .retry_stretch = 1});
    TimedPair pair(1h);
    pair.run_for(5s, Traffic::idle);
    sim::set_cable(1, false);
    pair.send_one();
    pair.run_for(10s, Traffic::idle);
    sim::set_cable(1, true);
    pair.run_for(10s, Traffic::idle);
    EXPECT_EQ(pair.right.frames.size(), 1U);
}

} // namespace
} // namespace ibx::verbs_test
