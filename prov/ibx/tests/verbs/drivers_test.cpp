// What real drivers and large fabrics do, and Soft-RoCE does not.
#include <csignal>

#include "link/verbs/wire.h"
#include "memory/memlock.h"
#include "simulated.h"
#include "support/failure.h"

namespace ibx::verbs_test {
namespace {

using Drivers = Simulated;
using namespace std::chrono_literals;

class SharedReceives : public Simulated {
protected:
    void SetUp() override {
        Simulated::SetUp();
        if (Host().is_strict()) GTEST_SKIP() << "there is no shared receive queue";
    }
};

class OnInfiniBand : public Simulated {
protected:
    void SetUp() override {
        Simulated::SetUp();
        if (Host().is_iwarp()) GTEST_SKIP() << "iWARP has no such thing";
    }
};

TEST_F(Drivers, AnInlineGrantThatIsNotKeptIsNotUsed) {
    for (const bool zero_message_size : {false, true}) {
        sim::reset({.quirks = {.no_inline = true, .zero_message_size = zero_message_size}});
        Pair pair;
        exchange_at_random(pair, 1, 160);
    }
}

TEST_F(Drivers, AMessageSizeOfZeroMeansUnknown) {
    sim::reset({.quirks = {.zero_message_size = true}});
    Pair pair;
    for (const auto direction : {kRead, kWrite}) {
        Job job(pair, direction, {3 << 20}, {3 << 20});
        pair.run(job.transfer);
        EXPECT_TRUE(job.arrived());
    }
}

void make_every_call_that_writes_to_a_socket() {
    sim::reset({.personality = sim::Personality::iwarp, .quirks = {.raises_sigpipe = true}});
    Pair pair;
    exchange_at_random(pair, 1, 50);
    End rejected, dropped, unanswered;
    pair.dial(rejected);
    pair.await_request()->reject(bytes_of("no"));
    pair.dial(dropped);
    pair.await_request().reset();
    pair.run_until([&] { return rejected.down && dropped.down; });
    pair.dial(unanswered);
    const auto request = pair.await_request();
    unanswered.connection.reset();
}

TEST_F(Drivers, ASigpipeFromSoftIwarpNeverReachesTheApplication) {
    static volatile sig_atomic_t caught;
    caught = 0;
    const auto before = std::signal(SIGPIPE, [](int) { caught = caught + 1; });
    make_every_call_that_writes_to_a_socket();
    EXPECT_EQ(caught, 0);

    sigset_t sigpipe;
    sigemptyset(&sigpipe);
    sigaddset(&sigpipe, SIGPIPE);
    for (const bool has_its_own : {false, true}) {
        pthread_sigmask(SIG_BLOCK, &sigpipe, nullptr);
        if (has_its_own) raise(SIGPIPE);
        make_every_call_that_writes_to_a_socket();
        EXPECT_EQ(caught, 0);
        pthread_sigmask(SIG_UNBLOCK, &sigpipe, nullptr);
        EXPECT_EQ(caught, int(has_its_own));
    }
    std::signal(SIGPIPE, before);
}

TEST_F(SharedReceives, ClosingWaitsForALateLastWqe) {
    sim::reset({.quirks = {.last_wqe = sim::LastWqe::late}});
    Pair bystanders;
    const auto posted = [&] {
        bystanders.b.turn();
        return sim::queue_pairs().at(1).receives_posted;
    };
    const size_t before = posted();
    for (const bool event_comes_first : {false, true}) {
        End left, right;
        bystanders.connect(left, right);
        left.connection.reset();
        bystanders.run_until([&] { return right.down; });
        if (!event_comes_first) right.connection.reset();
        sim::pass_time(1ms);
        bystanders.a.turn();
        bystanders.b.turn();
        right.connection.reset();
        EXPECT_EQ(sim::queue_pairs().size(), 2U);
        EXPECT_EQ(posted(), before);
    }
    exchange_at_random(bystanders, 1, 50);
}

TEST_F(SharedReceives, ALastWqeThatNeverComesLeaksNothing) {
    sim::reset({.quirks = {.last_wqe = sim::LastWqe::never}});
    Pair pair;
    pair.left.connection.reset();
    for (; pair.a.clock_ahead <= 3s; pair.a.clock_ahead += 1s) pair.a.turn();
    EXPECT_EQ(sim::queue_pairs().size(), 1U); // and the right one goes with its link
}

TEST_F(SharedReceives, AQueuePairThatWillNotStopIsDestroyedAtOnce) {
    sim::reset({.quirks = {.last_wqe = sim::LastWqe::late}});
    Pair pair;
    sim::fail_call(1, sim::kStopQueuePair);
    pair.left.connection.reset();
    EXPECT_EQ(sim::failed_call(), sim::kStopQueuePair);
    EXPECT_EQ(sim::queue_pairs().size(), 1U);
}

TEST_F(SharedReceives, AnIncastGrowsTheQueueInTwoSteps) {
    Crowd crowd(32, Settings::from_environment());
    for (int step = 0; step < 2; ++step) {
        for (End& end : crowd.callers) {
            while (end.try_send(pattern(8, 1))) crowd.a.poll();
        }
        const uint64_t posted = sim::counters().receives_posted;
        crowd.b.link->service(now());
        EXPECT_GT(sim::counters().receives_posted, posted) << "the new buffers wait for a poll";
        crowd.b.poll();
    }
    const size_t affordable = memlock_limit().value_or(SIZE_MAX) / 2 / verbs::kBufferSize;
    EXPECT_EQ(crowd.b.count("verbs_shared_receives"), std::min<size_t>(4095, affordable));
}

TEST_F(SharedReceives, AQueueThatHasGrownGrowsAgainBeforeItIsEmpty) {
    Crowd crowd(15, with_window(32));
    const Meter meter(crowd.b);
    for (End& end : crowd.callers) {
        const bool has_grown = meter("verbs_shared_receives") > 0;
        const uint64_t waits = sim::counters().rnr_waits;
        while (end.try_send(pattern(8, 1))) crowd.a.poll();
        EXPECT_FALSE(has_grown && sim::counters().rnr_waits > waits);
        crowd.b.link->service(now());
    }
    EXPECT_GT(meter("verbs_shared_receives"), 0U);
}

TEST_F(SharedReceives, AnAdapterThatIgnoresTheTimeoutWaitsForAStoppedPeer) {
    sim::reset({.quirks = {.ignores_ack_timeout = true}});
    Crowd crowd(4, Settings::from_environment());
    for (End& end : crowd.callers) {
        while (end.try_send(pattern(5000, 1))) crowd.a.poll();
    }
    ASSERT_GT(sim::counters().rnr_waits, 0U);
    for (; crowd.a.clock_ahead < 2min; crowd.a.clock_ahead += 1s) crowd.a.turn();
    for (const End& end : crowd.callers) EXPECT_EQ(end->fault.reason, "");
}

TEST_F(Drivers, IdlePeersAreProbedAFewAtATime) {
    constexpr size_t kPeers = 300;
    Crowd crowd(kPeers, with_window(2));
    for (End& end : crowd.callers) crowd.drain(end);
    const Meter in_all(crowd.a);
    const TimePoint start = now() + 1h;
    for (TimePoint time = start; time < start + 5s;) {
        const Meter at_once(crowd.a);
        time = crowd.a.link->service(time);
        crowd.a.poll();
        EXPECT_LE(at_once("verbs_probes"), 128U);
        // The walk over the connections survives the end of the one that is next.
        if (at_once("verbs_probes") == 128) crowd.callers[128].connection.reset();
    }
    EXPECT_GE(in_all("verbs_probes"), kPeers - 1);
}

TEST_F(Drivers, RelaxedOrderingIsForPoolsAndNotForRegions) {
    for (const bool relaxed : {false, true}) {
        sim::reset();
        Settings settings = Settings::from_environment();
        settings.relaxed_ordering = relaxed;
        Pair pair(settings);
        const sim::Counters pools = sim::counters();
        // Each host's scratch byte keeps its order.
        EXPECT_EQ(pools.relaxed_registrations, relaxed ? pools.registrations - 2 : 0);
        const Job job(pair, kWrite, {100}, {100});
        EXPECT_EQ(sim::counters().relaxed_registrations, pools.relaxed_registrations);
    }
}

TEST_F(Drivers, ARefusalOfRelaxedOrderingIsNoFailure) {
    sim::reset({.quirks = {.refuses_relaxed_ordering = true}});
    Settings settings = Settings::from_environment();
    settings.relaxed_ordering = true;
    Pair pair(settings);
    exchange_at_random(pair, 1, 50);
}

TEST_F(OnInfiniBand, TheServiceLevelReachesBothQueuePairs) {
    for (const bool roce : {false, true}) {
        sim::reset({.ports = {{.ethernet = roce}}});
        Settings settings = Settings::from_environment();
        settings.service_level = 5;
        const Pair pair(settings);
        ASSERT_EQ(sim::queue_pairs().size(), 2U);
        for (const sim::QueuePairInfo& queue : sim::queue_pairs())
            EXPECT_EQ(queue.service_level, roce ? 0 : 5);
    }
}

TEST_F(OnInfiniBand, ARejectWithNoDataNamesBothOfItsCauses) {
    const Network network;
    sim::refuse_requests(0, 28);
    End end;
    network.dial(end);
    network.run_until([&] { return end.down; });
    EXPECT_EQ(end->fault.code, FI_EAGAIN);
    for (const char* text : {"backlog", "several ports on a subnet", "FI_IBX_DEVICES"})
        EXPECT_NE(end->fault.reason.find(text), std::string::npos) << end->fault.reason;
}

TEST_F(OnInfiniBand, OnlyOneReasonOfARejectMeansThatNobodyListens) {
    const std::pair<int, const char*> cases[] = {{8, "nobody listens"}, {3, "reason 3"}, {13, "reason 13"}};
    const Network network;
    for (const auto& [reason, text] : cases) {
        sim::refuse_requests(0, reason);
        End end;
        network.dial(end);
        network.run_until([&] { return end.down; });
        EXPECT_EQ(end->fault.code, reason == 8 ? FI_ECONNREFUSED : FI_EHOSTUNREACH);
        EXPECT_NE(end->fault.reason.find(text), std::string::npos) << end->fault.reason;
    }
}

} // namespace
} // namespace ibx::verbs_test
