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

    void expect_both_to_fail_within(Span limit, int error = 0) {
        const Span start = elapsed();
        for (const Operation operation : {receive, send}) {
            const int outcome = a.outcome(operation).err;
            EXPECT_NE(outcome, 0);
            EXPECT_TRUE(error == 0 || outcome == error) << fi_strerror(outcome);
        }
        EXPECT_LE(elapsed() - start, limit);
        exchange(c, c_to_b, b, kMiB);
        EXPECT_EQ(c.statistic("connections"), 1U);
    }

    void expect_recovery() {
        pass(kPeerTimeout);
        exchange(a, a_to_b, b, kMiB);
        exchange(b, b.insert(a.name()), a, 8);
    }

    void expect_domain_to_refuse_work() {
        EXPECT_EQ(a.outcome(a.send(a_to_b, message, 3)).err, FI_ENODEV);
        EXPECT_FALSE(log.lines_with("has stopped working").empty());
    }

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

TEST_F(AdapterEvents, ACutCableIsFoundWithinThePeerTimeout) {
    sim::set_cable(0, false);
    expect_both_to_fail_within(kPeerTimeout, FI_ETIMEDOUT);
    sim::set_cable(0, true);
    expect_recovery();
}

TEST_F(AdapterEvents, APortGoesDownAndComesBack) {
    sim::set_port(0, false);
    expect_both_to_fail_within(kPeerTimeout, FI_ETIMEDOUT);
    EXPECT_FALSE(log.lines_with("port is down").empty());
    sim::set_port(0, true);
    expect_recovery();
}

TEST_F(AdapterEvents, ASendWaitsForAPortThatIsBackBeforeTheConnectTimeout) {
    sim::set_port(0, false);
    expect_both_to_fail_within(kPeerTimeout);
    const Operation received = b.receive(buffer, 4);
    a.inject(a_to_b, pattern(8, 4), 4);
    pass(kConnectTimeout / 2);
    sim::set_port(0, true);
    b.finish(received);
    check_pattern(buffer, 4);
}

TEST_F(AdapterEvents, AQueuePairFails) {
    sim::fail_queue_pair(queue_pair_of(a));
    expect_both_to_fail_within(100ms);
    expect_recovery();
}

TEST_F(AdapterEvents, TheCompletionQueueFails) {
    sim::fail_completion_queues(0);
    expect_both_to_fail_within(100ms);
    expect_domain_to_refuse_work();
    Node successor(on_adapter(0));
    exchange(successor, successor.insert(b.name()), b, kMiB);
}

TEST_F(AdapterEvents, TheAdapterIsRemoved) {
    sim::remove_adapter(0);
    expect_both_to_fail_within(100ms);
    expect_domain_to_refuse_work();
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
