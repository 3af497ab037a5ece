// A rail's return, and what the operator sees.
#include "simulation/rails_job.h"

namespace ibx::simulation {
namespace {

TEST(Return, ARailIsTakenBackAfterHours) {
    for_each_fault({kFirstOfA, kSecondOfB}, [](const PathFault& fault, int adapter) {
        Job job({.wiring = Wiring::separate_rails});
        job.warm_up();
        job.send_through([&] { fault.set(adapter, false); });
        pass(2h);
        fault.set(adapter, true);
        pass(kReturnLimit);
        job.warm_up();
        EXPECT_NEAR(job.share_of(adapter), 0.5, 0.1);
        job.expect_no_error_entry();
    });
}

// Gives how often the port carried data in the 800 ms for which it was up.
size_t flap(Job& job, int adapter, size_t times) {
    size_t used = 0;
    for (; times > 0; --times) {
        sim::set_port(adapter, false);
        pass(200ms);
        sim::set_port(adapter, true);
        pass(700ms);
        job.warm_up();
        used += job.share_of(adapter) > 0.1;
    }
    return used;
}

TEST(Return, AFlappingRailIsRested) {
    Job job;
    job.warm_up();
    EXPECT_LE(flap(job, kSecondOfA, 20), 6U);
    EXPECT_LE(job.log.lines_with("rail sim2 is lost").size(), 7U) << job.log.text();
    pass(5min + kReturnLimit);
    job.warm_up();
    EXPECT_NEAR(job.share_of(kSecondOfA), 0.5, 0.1);
}

TEST(Return, ARestEndsWhenNoOtherRailWorks) {
    Job job;
    job.warm_up();
    flap(job, kSecondOfA, 10);
    EXPECT_LE(job.send_through([] { sim::set_port(kFirstOfA, false); }), kSilentCut.limit);
    job.expect_no_error_entry();
}

TEST(RailReports, AreOneLineForAllPeersAndDomains) {
    for_each_fault({kFirstOfA}, [](const PathFault& fault, int adapter) {
        Job job;
        const auto second_domain = job.open(0);
        std::vector<std::unique_ptr<Node>> peers(8);
        for (auto& peer : peers) peer = job.open(1);
        const auto talk_to_all = [&] {
            for (Node* node : {job.a.get(), second_domain.get()}) {
                for (const auto& peer : peers) exchange(*node, node->insert(peer->name()), *peer, kMiB);
            }
        };
        talk_to_all();
        for (const bool working : {false, true}) {
            fault.set(adapter, working);
            talk_to_all();
            pass(1min);
            talk_to_all();
            EXPECT_EQ(job.log.lines_with("rail sim0 is lost").size(), 1U) << job.log.text();
            EXPECT_EQ(job.log.lines_with("rail sim0 is back").size(), size_t{working}) << job.log.text();
        }
    });
}

// The first probe is lost if the cable's other end is not up yet.
TEST(RailReports, AreOneLineForACableWhoseEndsReturnAMomentApart) {
    for (const bool other_end_returns : {true, false}) {
        Job job;
        job.warm_up();
        job.send_through([] {
            sim::set_port(kFirstOfA, false);
            sim::set_port(kFirstOfB, false);
        });
        pass(200ms);
        sim::set_port(kFirstOfA, true);
        pass(other_end_returns ? Span(300ms) : Span(5s));
        sim::set_port(kFirstOfB, other_end_returns);
        pass(kReturnLimit);
        EXPECT_EQ(job.log.lines_with("rail sim0 is lost").size(), other_end_returns ? 1U : 2U)
            << job.log.text();
        EXPECT_EQ(job.a->statistic("rail0_up"), other_end_returns);
    }
}

TEST(RailReports, OutlastThePeerThatShowedTheCut) {
    Job job;
    job.warm_up();
    sim::set_cable(kFirstOfA, false);
    job.warm_up();
    pass(1s);
    job.close_b();
    for (int turn = 0; turn < 3; ++turn) {
        pass(10s);
        EXPECT_EQ(job.a->statistic("rail0_up"), 0U);
        const auto peer = job.open(1);
        exchange(*job.a, job.a->insert(peer->name()), *peer, kMiB);
        pass(5s);
    }
    EXPECT_EQ(job.log.lines_with("rail sim0 is lost").size(), 1U);
}

TEST(RailReports, CountBytesResendsAndLosses) {
    Job job;
    job.warm_up();
    const auto of_a = [&](const char* name) { return job.a->statistic(name); };
    const uint64_t before[] = {of_a("rail0_bytes"), of_a("rail1_bytes")};
    job.stream(Traffic::writes);
    EXPECT_NEAR(double(of_a("rail0_bytes") - before[0]) / (kStreamLength * kMiB), 0.5, 0.1);
    EXPECT_NEAR(double(of_a("rail1_bytes") - before[1]) / (kStreamLength * kMiB), 0.5, 0.1);
    for (const char* name : {"resumes", "rail0_resends", "rail1_resends", "rail0_losses", "rail1_losses"})
        EXPECT_EQ(of_a(name), 0U) << name;

    job.send_through([] { sim::set_cable(kFirstOfA, false); });
    pass(kReturnLimit);
    EXPECT_GE(of_a("resumes"), 1U);
    EXPECT_GE(of_a("rail0_resends") + of_a("rail1_resends"), 1U);
    EXPECT_EQ(of_a("rail0_up"), 0U);
    EXPECT_EQ(of_a("rail1_up"), 1U);

    sim::set_cable(kFirstOfA, true);
    pass(kReturnLimit);
    EXPECT_EQ(of_a("rail0_up"), 1U);
    EXPECT_EQ(of_a("rail0_losses"), 1U);
    EXPECT_EQ(of_a("rail1_losses"), 0U);
}

} // namespace
} // namespace ibx::simulation
