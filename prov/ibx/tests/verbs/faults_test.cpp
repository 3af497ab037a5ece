// Failures of cables, adapters, verbs and memory.
#include <filesystem>

#include "failing_new.h"
#include "simulated.h"
#include "support/failure.h"

namespace ibx::verbs_test {
namespace {

using Faults = Simulated;
using namespace std::chrono_literals;

struct TwoAdapters : Pair {
    TwoAdapters() : Pair(Settings::from_environment(), Settings::from_environment(), port_of_adapter(1)) {}

    // Only host a runs, in steps of a second. Says how long it took to give up, if it did.
    Duration let_time_pass(Duration most) {
        const Duration start = a.clock_ahead;
        for (; !left.down && a.clock_ahead - start < most; a.clock_ahead += 1s) a.turn();
        return a.clock_ahead - start;
    }
};

size_t open_descriptors() { return std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {}); }

// A whole life of two links. A failure may cut it short, as an exception or a connection that is down.
bool live_through() {
    const Network network(with_window(4));
    Job read(network, kRead, {3000, 3000}, {6000});
    Job write(network, kWrite, {100}, {100}, true);
    End left, right;
    const auto await = [&](const auto& done) {
        network.run_until([&] { return left.down || right.down || done(); });
        return !left.down && !right.down;
    };
    network.dial(left);
    std::unique_ptr<Request> request;
    if (!await([&] { return bool(request = network.listener->next()); })) return false;
    right.adopt(network.b.link->accept(std::move(request), bytes_of("welcome")));
    if (!await([&] { return left.up; })) return false;
    network.b.link->arm();
    for (size_t size = 0; size < 6000; size += 1000) {
        if (!await([&] { return left.try_send(pattern(size, 1), {.more = size == 0}); })) return false;
    }
    left->start(read.transfer);
    left->start(write.transfer);
    network.b.link->arm();
    if (!await([&] { return left.finished.size() == 2 && right.frames.size() == 6; })) return false;
    return read.arrived() && write.arrived();
}

void fail_each_in_turn(void (*arrange)(size_t nth), bool (*struck)()) {
    ASSERT_TRUE(live_through());
    const size_t descriptors = open_descriptors();
    for (size_t nth = 1;; ++nth) {
        bool whole = false;
        arrange(nth);
        try {
            whole = live_through();
        } catch (const Failure& failure) {
            EXPECT_GT(failure.code(), 0);
        } catch (const std::bad_alloc&) {
        }
        const bool failed = struck();
        arrange(0);
        ASSERT_TRUE(sim::live_objects() == sim::LiveObjects{}) << "failure " << nth;
        ASSERT_EQ(open_descriptors(), descriptors) << "failure " << nth;
        if (failed) continue;
        EXPECT_TRUE(whole);
        EXPECT_GT(nth, 50U);
        return;
    }
}

TEST_F(Faults, EachVerbFailsCleanly) {
    fail_each_in_turn([](size_t nth) { sim::fail_call(nth); }, [] { return !sim::failed_call().empty(); });
}

TEST_F(Faults, EachAllocationFailsCleanly) { fail_each_in_turn(fail_allocation, allocation_failed); }

TEST_F(Faults, ACutCableIsNoticedInTime) {
    for (const bool busy : {false, true}) {
        sim::reset({.adapters = 2});
        TwoAdapters pair;
        pair.let_time_pass(7s);
        sim::set_cable(1, false);
        if (busy) pair.send(pair.left, pattern(5000, 1));
        EXPECT_LT(pair.let_time_pass(1h), pair.a.settings.peer_timeout);
        EXPECT_EQ(pair.left->fault.code, FI_ETIMEDOUT);
    }
}

TEST_F(Faults, ADeadHostDoesNotRefusePortZero) {
    sim::reset({.adapters = 2});
    const TwoAdapters pair;
    for (const bool alive : {true, false}) {
        sim::set_cable(1, alive);
        End probe;
        probe.adopt(pair.a.link->connect(pair.a.address(), pair.b.address(), bytes_of("hello")));
        pair.run_until([&] { return probe.down; });
        EXPECT_EQ(probe->fault.code, alive ? FI_ECONNREFUSED : FI_EHOSTUNREACH);
    }
}

TEST_F(Faults, AStoppedPeerStaysAlive) {
    sim::reset({.adapters = 2});
    TwoAdapters pair;
    size_t sent = 0;
    for (int round = 0; round < 4; ++round) {
        while (pair.left.try_send(pattern(5000, sent))) ++sent;
        pair.let_time_pass(5min);
    }
    ASSERT_FALSE(pair.left.down) << pair.left->fault.reason;
    pair.run_until([&] { return pair.right.frames.size() == sent; });
}

TEST_F(Faults, APortThatComesBackServesAgain) {
    sim::reset({.adapters = 2});
    TwoAdapters pair;
    sim::set_port(0, false);
    EXPECT_TRUE(is_readable(pair.a.link->service_fd()));
    pair.let_time_pass(1h);
    EXPECT_NE(pair.left->fault.reason.find("port is down"), std::string::npos) << pair.left->fault.reason;
    sim::set_port(0, true);
    End left, right;
    pair.connect(left, right);
}

TEST_F(Faults, AQueuePairErrorReachesTheLinkThatOwnsIt) {
    Pair pair;
    End left, right;
    pair.connect(left, right);
    sim::fail_queue_pair(accepting_queue_pair());
    pair.a.link->service(now());
    EXPECT_TRUE(is_readable(pair.b.link->service_fd()));
    pair.run_until([&] { return left.down && right.down; });
    exchange_at_random(pair, 1, 50);
}

TEST_F(Faults, ABrokenAdapterEndsEveryConnection) {
    for (const auto break_adapter : {sim::fail_completion_queues, sim::remove_adapter}) {
        sim::reset({.adapters = 2});
        TwoAdapters pair;
        break_adapter(0);
        pair.run_until([&] { return pair.left.down; });
        EXPECT_EQ(pair.left->fault.code, FI_ENODEV);
        EXPECT_FALSE(is_readable(pair.a.link->service_fd()) &&
                     (pair.a.turn(), is_readable(pair.a.link->service_fd())));
        End another;
        EXPECT_THROW(pair.dial(another), Failure);
    }
}

TEST_F(Faults, AFailureOutsideAPollWakesASleeper) {
    Pair pair;
    for (const char* call : {"ibv_req_notify_cq", "ibv_post_send"}) {
        sim::fail_call(1, call);
        pair.a.link->arm();
        pair.a.poll();
        if (sim::failed_call().empty()) pair.left.try_send(pattern(8, 1));
        EXPECT_TRUE(is_readable(pair.a.link->wake_fd())) << call;
    }
    pair.a.poll();
    EXPECT_EQ(pair.left->fault.code, FI_EIO);
}

} // namespace
} // namespace ibx::verbs_test
