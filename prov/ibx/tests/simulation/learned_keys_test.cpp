// RMA under the application's keys through faults and with a stopped target, and ordered RMA in flight.
#include "simulation/rails_job.h"
#include "simulation/stopping.h"

namespace ibx::simulation {
namespace {

// The second write gives the queue pair its first completion, which a one-sided write waits for.
void learn_key(Job& job, const Region& region, View contents) {
    for (int turn = 0; turn < 2; ++turn)
        job.a->finish(job.a->write(job.to_b, contents.first(1), region.remote));
}

TEST(LearnedKeys, ALargeWriteSurvivesEveryFault) {
    for (const bool reports_psn : {true, false}) {
        for_each_fault({kFirstOfA, kFirstOfB}, [=](const PathFault& fault, int adapter) {
            const Mapping local(kMiB), remote(kMiB);
            Job job({.mr_mode = kApplicationKeys, .reports_psn = reports_psn});
            const Region region = job.b->expose(remote);
            job.a->finish(job.a->write(job.to_b, local, region.remote));
            fill(local, 1);
            const Operation written = job.a->write(job.to_b, local, region.remote);
            wait_until("the write has begun to land", [&] { return has_pattern(remote.first(4 * kKiB), 1); });
            fault.set(adapter, false);
            job.a->finish(written);
            check_pattern(remote, 1);
            EXPECT_EQ(job.a->statistic("one_sided_ops"), reports_psn && !on_iwarp() ? 1U : 0U);
            job.expect_no_error_entry();
        });
    }
}

TEST(LearnedKeys, AreStripedOverTheRails) {
    Job job({.mr_mode = kApplicationKeys});
    job.warm_up();
    job.stream(Traffic::writes);
    const uint64_t served = job.b->statistic("served_rma_ops");
    for (const Traffic traffic : {Traffic::reads, Traffic::writes})
        EXPECT_NEAR(job.share_of(kSecondOfA, traffic), 0.5, 0.1);
    EXPECT_TRUE(on_iwarp() || job.b->statistic("served_rma_ops") == served);
}

TEST(LearnedKeys, AreDoneWithoutWhereTheMemlockLimitRefuses) {
    const Mapping remote(16 * kMiB);
    Job job({.ports = {1, 1}, .mr_mode = kApplicationKeys, .memlock = 8 * kMiB});
    const Region region = job.b->expose(remote);
    for (const uint64_t seed : {1, 2, 3}) {
        job.a->finish(job.a->write(job.to_b, pattern(kKiB, seed), region.remote));
        check_pattern(remote.first(kKiB), seed);
    }
    EXPECT_EQ(job.b->statistic("served_rma_ops"), 3U);
    EXPECT_LE(job.b->statistic("failed_registrations"), 1U);
}

TEST(LearnedKeys, RemoteDataComesOnceAndAfterItsBytesWhereverACutFalls) {
    for (int steps = 0; steps < 12; ++steps) {
        SCOPED_TRACE(steps);
        Bytes local = pattern(6 * kKiB, 1), remote = blank(local.size());
        Job job({.mr_mode = kApplicationKeys});
        const Region region = job.b->expose(remote);
        learn_key(job, region, remote);
        sim::set_stepped(true);
        const Operation written = job.a->start([&](Operation context) {
            return fi_writedata(job.a->ep(), local.data(), local.size(), nullptr, 9, job.to_b, 0,
                                region.remote.key, context);
        });
        for (int step = 0; step < steps; ++step) sim::step();
        sim::set_cable(kFirstOfA, false);
        EXPECT_EQ(job.b->next().data, 9U);
        check_pattern(remote, 1);
        job.a->finish(written);
        job.expect_no_error_entry();
    }
}

TEST(LearnedKeys, ATrailerNeedsNoAnswerFromTheTarget) {
    if (on_iwarp()) GTEST_SKIP() << "iWARP learns no keys";
    Bytes local = pattern(64 * kKiB, 1), remote = blank(local.size());
    Job job({.ports = {1, 1}, .mr_mode = kApplicationKeys});
    const Region region = job.b->expose(remote);
    learn_key(job, region, remote);
    job.a->pause();
    check(fi_writedata(job.a->ep(), local.data(), local.size(), nullptr, 9, job.to_b, 0, region.remote.key,
                       nullptr));
    const std::shared_ptr<void> stopped = stop_domain(0);
    EXPECT_EQ(job.b->next().data, 9U) << "though the initiator has not run since its call";
    check_pattern(remote, 1);
}

// The initiator is stopped once it has posted, so only what it has let go at once can land.
TEST(OrderedRma, IsPipelined) {
    constexpr size_t kCount = 12;
    for (const auto& [mr_mode, order] : {std::pair<int, uint64_t>{kProviderKeys, FI_ORDER_WAW},
                                         {kApplicationKeys, FI_ORDER_WAW},
                                         {kProviderKeys, FI_ORDER_WAS}}) {
        Bytes local = pattern(kCount * 8, 1), remote = blank(local.size());
        Job job({.ports = {1, 1}, .mr_mode = mr_mode, .order = order});
        const Region region = job.b->expose(remote);
        learn_key(job, region, remote);
        job.a->pause();
        for (size_t at = 0; at < local.size(); at += 8)
            job.a->write(job.to_b, View(local).subspan(at, 8), region.remote + at);
        const std::shared_ptr<void> stopped = stop_domain(0);
        wait_until("all writes land", [&] { return has_pattern(remote, 1); });
    }
}

TEST(OrderedRma, KeepsItsOrderWhenALearnedKeyIsRefused) {
    constexpr uint64_t kCount = 12;
    uint64_t old_word = 0, word = 0;
    const auto as_buffer = [](uint64_t& value) {
        return Buffer(reinterpret_cast<uint8_t*>(&value), sizeof value);
    };
    Job job({.ports = {1, 1}, .mr_mode = kApplicationKeys, .order = FI_ORDER_WAW | FI_ORDER_RAW});
    Region region = job.b->expose(as_buffer(old_word));
    job.a->finish(job.a->write(job.to_b, as_buffer(word), region.remote));
    job.b->domain->next_key = region.remote.key;
    region.mr.reset();
    region = job.b->expose(as_buffer(word));
    for (uint64_t value = 1; value <= kCount; ++value)
        job.a->write(job.to_b, as_buffer(value), region.remote, FI_INJECT);
    uint64_t seen = 0;
    job.a->finish(job.a->read(job.to_b, as_buffer(seen), region.remote));
    EXPECT_EQ(seen, kCount);
    EXPECT_EQ(old_word, 0U);
    EXPECT_EQ(job.a->statistic("resumes"), on_iwarp() ? 0U : 1U);
}

} // namespace
} // namespace ibx::simulation
