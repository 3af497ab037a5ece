// The provider on the mlx5 model, through libfabric.
#include "harness/harness.h"

#include <sys/resource.h>

#include <thread>

#include "sim/control.h"

namespace ibx::test {
namespace {

class Mlx5 : public testing::TestWithParam<bool> {
protected:
    const Setting direct_{"FI_IBX_MLX5_DIRECT", GetParam() ? "yes" : nullptr};
};

TEST_P(Mlx5, TheStatisticsShowThePath) {
    Pair pair;
    pair.warm_up();
    const uint64_t doorbells = total(pair, "verbs_doorbells");
    EXPECT_GT(doorbells, 0U);
    EXPECT_GE(total(pair, GetParam() ? "verbs_mlx5_doorbells" : "verbs_extended_doorbells"), doorbells);
    EXPECT_EQ(total(pair, GetParam() ? "verbs_extended_doorbells" : "verbs_mlx5_doorbells"), 0U);
}

// Each break leaves entries of a destroyed QP in the CQ, and buffers to be put back in the SRQ's list.
TEST_P(Mlx5, MessagesSurviveQueuePairsThatBreak) {
    constexpr size_t kBreaks = 12;
    constexpr size_t kBurst = 100;
    const auto size_of = [](size_t number) { return number % 25 == 0 ? 100'000 : number * 7 % 300; };
    Pair pair;
    pair.warm_up();
    for (size_t round = 0; round < kBreaks; ++round) {
        const std::vector<sim::QueuePairInfo> before = sim::queue_pairs();
        std::vector<Bytes> messages(kBurst);
        std::vector<Bytes> buffers(kBurst);
        std::vector<std::pair<Operation, Operation>> operations;
        for (size_t number = 0; number < kBurst; ++number) {
            messages[number] = pattern(size_of(number), round + number);
            buffers[number] = blank(size_of(number));
            operations.emplace_back(pair.b.receive(buffers[number], 0),
                                    pair.a.send(pair.to_b, messages[number], 0));
            if (number == round * 7) sim::fail_queue_pair(before.at(before.size() - 1 - round % 2).number);
        }
        for (const auto& [receive, send] : operations) {
            pair.b.finish(receive);
            pair.a.finish(send);
        }
        ASSERT_TRUE(buffers == messages);
        ASSERT_GT(sim::queue_pairs().back().number, before.back().number);
    }
}

INSTANTIATE_TEST_SUITE_P(, Mlx5, testing::Bool(),
                         [](const auto& test) { return test.param ? "Direct" : "Default"; });

void expect_default_path_because(const char* cause) {
    const Setting direct("FI_IBX_MLX5_DIRECT", "1");
    const LogCapture log;
    Pair pair;
    pair.warm_up();
    EXPECT_EQ(pair.a.statistic("verbs_mlx5_doorbells"), 0U);
    EXPECT_FALSE(log.lines_with(cause).empty());
}

TEST(Mlx5Direct, GivesWayToStrictReceiveBuffers) {
    const Setting strict("FI_IBX_RECEIVE_BUFFERS", "strict");
    expect_default_path_because("needs shared receive buffers");
}

TEST(Mlx5Direct, GivesWayToSignatures) {
    const Setting signs("MLX5_SRQ_SIGNATURE", "1");
    expect_default_path_because("MLX5_SRQ_SIGNATURE is set");
}

TEST(Mlx5Direct, GivesWayIfItsCqIsRefused) {
    const Setting direct("FI_IBX_MLX5_DIRECT", "1");
    const Node loads_the_providers;
    sim::fail_call(1, "ibv_create_cq");
    expect_default_path_because("is ignored on mlx5_0: creating a completion queue");
}

TEST(Mlx5Default, APeekSeesAllThatHasArrived) {
    constexpr uint64_t kLast = 10;
    const Setting no_standby("FI_IBX_PROGRESS_INTERVAL", "600s");
    Pair pair;
    for (int count = 0; count < 40; ++count) pair.warm_up(); // so that completions come singly
    pair.b.pause();
    for (uint64_t tag = 1; tag <= kLast; ++tag) pair.a.inject(pair.to_b, {}, tag);
    std::this_thread::sleep_for(1us);
    const fi_msg_tagged wanted{.addr = FI_ADDR_UNSPEC, .tag = kLast, .context = pair.b.operation()};
    check(fi_trecvmsg(pair.b.ep(), &wanted, FI_PEEK | FI_COMPLETION));
    pair.b.resume();
    pair.b.finish(wanted.context);
}

TEST(Mlx5Default, AMemlockLimitMustHoldTheCqToo) {
    Child([](Pipe&) {
        const Node loads_the_providers;
        const rlimit limit{512 << 10, 512 << 10};
        check_system(setrlimit(RLIMIT_MEMLOCK, &limit));
        become_ordinary_user();
        const LogCapture log;
        EXPECT_ANY_THROW(const Node node);
        EXPECT_EQ(log.lines_with("needs 851 KiB of locked memory").size(), 1U);
    }).join();
}

} // namespace
} // namespace ibx::test
