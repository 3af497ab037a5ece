// Large transfers over several rails.
#include "simulation/rails_job.h"

namespace ibx::simulation {
namespace {

double rate_of(const Plan& plan, Traffic traffic) {
    Job job(plan);
    job.warm_up();
    job.stream(traffic);
    return job.stream(traffic);
}

std::vector<sim::PortShape> with_second_rail_at(unsigned gigabits) {
    return {{}, {}, {.gigabits = gigabits}, {.gigabits = gigabits}};
}

TEST(Striping, TwoEqualRailsNearlyDoubleTheRate) {
    for (const Traffic traffic : {Traffic::messages, Traffic::reads, Traffic::writes}) {
        SCOPED_TRACE("traffic " + std::to_string(int(traffic)));
        const double one = rate_of({.rails = "1"}, traffic);
        EXPECT_NEAR(one, 97.5, 2.5);
        for (const Wiring wiring : {Wiring::one_subnet, Wiring::separate_rails}) {
            const double gain = rate_of({.wiring = wiring}, traffic) / one;
            std::printf("two rails give %.3f times one\n", gain);
            EXPECT_GE(gain, 1.9);
        }
    }
}

TEST(Striping, UnequalRailsGiveNearlyTheirSum) {
    for (const Traffic traffic : {Traffic::messages, Traffic::reads, Traffic::writes}) {
        const double share = rate_of({.shapes = with_second_rail_at(40)}, traffic) / 140;
        std::printf("unequal rails give %.3f of their sum\n", share);
        EXPECT_GE(share, 0.9) << "traffic " << int(traffic);
    }
}

TEST(Striping, AMuchSlowerPortCarriesNothingUntilTheFastOneFails) {
    Job job({.wiring = Wiring::separate_rails, .shapes = with_second_rail_at(10)});
    job.warm_up();
    job.stream(Traffic::writes);
    EXPECT_LT(sim::bytes_through(kSecondOfA), kOnlyProbes);
    sim::set_port(kFirstOfA, false);
    EXPECT_GE(job.share_of(kSecondOfA), 1.0);
    sim::set_port(kFirstOfA, true);
    pass(kReturnLimit);
    job.warm_up();
    EXPECT_LT(job.share_of(kSecondOfA), 0.01);
}

TEST(Striping, AThirdPortStandsByUnlessItIsAskedFor) {
    EXPECT_NEAR(rate_of({.ports = {3, 3}}, Traffic::messages), 195, 5);
    EXPECT_GE(rate_of({.ports = {3, 3}, .rails = "3"}, Traffic::messages), 0.9 * 300);
}

TEST(Striping, WorksOnConnectedEndpoints) { EXPECT_GE(rate_of({.type = FI_EP_MSG}, Traffic::messages), 190); }

TEST(Striping, HostsMayHaveDifferentNumbersOfPorts) {
    for (const Wiring wiring : {Wiring::one_subnet, Wiring::separate_rails}) {
        for (const std::vector<size_t>& ports : {std::vector<size_t>{1, 2}, {2, 1}, {3, 2}, {2, 3}}) {
            EXPECT_GE(rate_of({.ports = ports, .wiring = wiring}, Traffic::messages),
                      95.0 * std::min(ports[0], ports[1]))
                << ports[0] << " and " << ports[1] << " ports, wiring " << int(wiring);
        }
    }
}

TEST(Striping, SmallMessagesMakeNoSecondQueuePair) {
    Job job;
    for (const size_t size : {size_t{8}, 16 * kKiB, 255 * kKiB}) exchange(*job.a, job.to_b, *job.b, size);
    pass(1min);
    EXPECT_EQ(sim::counters().connections, 1U);
    job.warm_up();
    EXPECT_EQ(connections_of(*job.a).size(), 2U);
    EXPECT_EQ(sim::live_objects().queue_pairs, 4U);
}

} // namespace
} // namespace ibx::simulation
