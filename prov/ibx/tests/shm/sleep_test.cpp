#include <poll.h>

#include <random>

#include "harness/environment.h"
#include "rig.h"

namespace ibx::test {
namespace {

bool woken(const Host& host) { return readable(host.link->wake_fd()); }

bool parked(const End& end) { return end.connection->describe().find("parked=1") != std::string::npos; }

void go_to_sleep(Host& host) {
    do host.link->arm();
    while (host.poll() > 0);
    require(!woken(host), "a link with nothing to do may sleep");
}

void make_busy(Host& host, End& from) {
    for (int i = 0; i < 1000; ++i) {
        from.try_send(8, 0);
        host.poll();
    }
}

TEST(Sleep, AFrameWakesAndOnlyArmClears) {
    Host left, right;
    auto [near, far] = join(left, right);
    for (int round = 0; round < 4; ++round) {
        if (round % 2) make_busy(right, near);
        go_to_sleep(right);
        near.try_send(8, 0);
        EXPECT_TRUE(woken(right));
        right.poll_steadily();
        right.link->service(now());
        EXPECT_TRUE(woken(right));
    }
}

TEST(Sleep, RoomWakesARefusedSender) {
    for (const size_t size : {8, 20'000}) {
        Host left, right;
        auto [near, far] = join(left, right);
        near.send_until_refused(size);
        go_to_sleep(left);
        right.poll();
        right.poll();
        EXPECT_TRUE(woken(left));
        left.poll();
        EXPECT_EQ(near.writables, 1U);
    }
}

TEST(Sleep, ConnectionEventsWake) {
    Host left, right;
    End& near = left.dial(right.address());
    go_to_sleep(left);
    go_to_sleep(right);
    End& far = right.accept();
    right.link->service(now());
    left.link->service(now());
    EXPECT_TRUE(woken(left));
    right.link->service(now());
    EXPECT_TRUE(woken(right));

    go_to_sleep(left);
    far.connection.reset();
    EXPECT_TRUE(readable(left.link->service_fd()));
    left.link->service(now());
    EXPECT_TRUE(woken(left));
    go_to_sleep(left);
    EXPECT_TRUE(near.down);
}

TEST(Sleep, SteadyPollingStopsCostingTheSender) {
    Host left, right;
    auto [near, far] = join(left, right);
    go_to_sleep(right);
    EXPECT_TRUE(parked(far));
    make_busy(right, near);
    EXPECT_FALSE(parked(far));
}

TEST(Sleep, AnArmedLinkThatIsPolledMeanwhileStillWakes) {
    Host left, right;
    auto [near, far] = join(left, right);
    near.try_send(8, 0);
    right.link->arm();
    right.poll_steadily();
    near.try_send(8, 0);
    EXPECT_TRUE(woken(right));
}

// Stands in for a frame whose writer saw the connection polled just as its reader parked it.
TEST(Sleep, AFrameThatRangNoBellIsFoundByTheSweep) {
    Host left, right;
    auto [near, far] = join(left, right);
    right.link->service(now());
    make_busy(right, near);
    right.poll();
    near.try_send(8, 0);
    right.link->arm();
    ASSERT_TRUE(readable(right.link->service_fd(), kPatienceMs));
    right.link->service({});
    EXPECT_TRUE(woken(right));
}

// Spins for a random while and then sleeps, with no timeout to help.
void wait_for_news(Host& host, std::mt19937& random) {
    for (size_t spins = random() % 4 ? 1 : random() % 2000; spins > 0; --spins) {
        if (host.poll() > 0) return;
    }
    host.link->arm();
    while (host.poll() == 0) {
        pollfd fds[] = {{host.link->wake_fd(), POLLIN}, {host.link->service_fd(), POLLIN}};
        require(poll(fds, 2, kPatienceMs) > 0, "no wake-up is lost");
        if (fds[0].revents) return;
        host.link->service({});
    }
}

TEST(SleepThreads, AStreamBetweenSleepersLosesNoWakeUp) {
    Settings narrow = Settings::defaults();
    narrow.credits = 2;
    Host left(narrow), right;
    const Ends ends = join(left, right);
    const size_t count = scaled(1000, 5000, 1'000'000);
    in_threads(2, [&](size_t thread) {
        std::mt19937 random(thread);
        for (size_t i = 0; i < count; ++i) {
            if (thread == 0) {
                while (!ends.near.try_send(8 + i % 100, i)) wait_for_news(left, random);
                continue;
            }
            while (ends.far.frames.empty()) wait_for_news(right, random);
            check_pattern(ends.far.frames.front(), i);
            ends.far.frames.pop_front();
        }
    });
}

} // namespace
} // namespace ibx::test
