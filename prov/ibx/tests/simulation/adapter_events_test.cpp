// What the application sees when the adapter, its port or the cable fails.
#include "simulation/stage.h"

namespace ibx::simulation {
namespace {

// A and B are on adapters of their own. A waits for B in two ways, and C has nothing to do with A.
class AdapterEvents : public testing::Test {
protected:
    AdapterEvents() {
        exchange(a, a_to_b, b, 8);
        exchange(c, c_to_b, b, 8);
        receive = a.receive(buffer, 1, 0, a_to_b);
        send = a.send(a_to_b, message, 2);
        pass(100ms);
    }

    void expect_both_to_time_out() {
        const Span start = elapsed();
        for (const Operation operation : {receive, send}) {
            EXPECT_EQ(a.outcome(operation).err, FI_ETIMEDOUT);
            EXPECT_GE(elapsed() - start, kPeerTimeout);
        }
        EXPECT_LE(elapsed() - start, kTooLongAnOutage);
        expect_c_to_be_spared();
    }

    void expect_both_to_finish_within(Span limit) {
        const Span start = elapsed();
        Bytes arrived = blank(kMiB);
        b.inject(b.insert(a.name()), pattern(8, 2), 1);
        b.finish(b.receive(arrived, 2));
        a.finish(send);
        a.finish(receive);
        EXPECT_LE(elapsed() - start, limit);
        check_pattern(arrived, 1);
        check_pattern(buffer, 2);
        expect_c_to_be_spared();
        expect_recovery();
        EXPECT_EQ(a.pending() + b.pending(), 0U) << log.text();
    }

    void expect_c_to_be_spared() {
        exchange(c, c_to_b, b, kMiB);
        EXPECT_EQ(c.statistic("connections"), 1U);
        EXPECT_EQ(c.statistic("resumes"), 0U);
    }

    void expect_recovery() {
        pass(kPeerTimeout);
        exchange(a, a_to_b, b, kMiB);
        exchange(b, b.insert(a.name()), a, 8);
    }

    static constexpr Span kShortOutage = kPeerTimeout * 3 / 4;
    Stage stage{{.adapters = 3}};
    LogCapture log;
    Bytes buffer = blank(8);
    Bytes message = pattern(kMiB, 1);
    Node a{on_adapter(0)};
    Node b{on_adapter(1)};
    Node c{on_adapter(2)};
    fi_addr_t a_to_b = a.insert(b.name());
    fi_addr_t c_to_b = c.insert(b.name());
    Operation receive = nullptr;
    Operation send = nullptr;
};

TEST_F(AdapterEvents, ACableThatIsBackInTimeCostsOnlyTime) {
    sim::set_cable(0, false);
    pass(kShortOutage);
    sim::set_cable(0, true);
    expect_both_to_finish_within(kPeerTimeout - kShortOutage);
}

TEST_F(AdapterEvents, ACableThatStaysCutFailsOperationsAfterThePeerTimeout) {
    sim::set_cable(0, false);
    expect_both_to_time_out();
    sim::set_cable(0, true);
    expect_recovery();
}

TEST_F(AdapterEvents, APortThatIsBackInTimeCostsOnlyTime) {
    sim::set_port(0, false);
    pass(kShortOutage);
    sim::set_port(0, true);
    expect_both_to_finish_within(kPeerTimeout - kShortOutage);
}

TEST_F(AdapterEvents, APortThatStaysDownFailsOperationsAfterThePeerTimeout) {
    sim::set_port(0, false);
    expect_both_to_time_out();
    EXPECT_EQ(log.lines_with("rail sim0 is lost").size(), 1U) << log.text();
    sim::set_port(0, true);
    expect_recovery();
}

TEST_F(AdapterEvents, ASendWaitsForAPortThatIsBackBeforeTheConnectTimeout) {
    sim::set_port(0, false);
    expect_both_to_time_out();
    const Operation received = b.receive(buffer, 4);
    a.inject(a_to_b, pattern(8, 4), 4);
    pass(kConnectTimeout / 2);
    sim::set_port(0, true);
    b.finish(received);
    check_pattern(buffer, 4);
}

TEST_F(AdapterEvents, AFailedQueuePairIsReplaced) {
    sim::fail_queue_pair(queue_pair_of(a));
    expect_both_to_finish_within(100ms);
    EXPECT_EQ(a.statistic("resumes"), 1U);
}

TEST_F(AdapterEvents, AFailedCompletionQueueIsReplaced) {
    sim::fail_completion_queues(0);
    expect_both_to_finish_within(100ms);
}

TEST_F(AdapterEvents, AnAdapterThatIsBackInTimeCostsOnlyTime) {
    sim::remove_adapter(0);
    pass(kShortOutage);
    sim::restore_adapter(0);
    expect_both_to_finish_within(kPeerTimeout - kShortOutage);
    Node newcomer(on_adapter(2));
    exchange(newcomer, newcomer.insert(a.name()), a, kMiB);
}

TEST_F(AdapterEvents, AnAdapterThatStaysAwayFailsOperationsAfterThePeerTimeout) {
    sim::remove_adapter(0);
    expect_both_to_time_out();
    sim::restore_adapter(0);
    pass(kPeerTimeout);
    expect_recovery();
}

TEST_F(AdapterEvents, APeerThatMakesNoCallStaysAlive) {
    pass(10 * kPeerTimeout);
    Bytes arrived = blank(kMiB);
    b.finish(b.receive(arrived, 2));
    a.finish(send);
    check_pattern(arrived, 1);
    EXPECT_FALSE(a.has_finished(receive));
}

} // namespace
} // namespace ibx::simulation
