#include "memory/topology.h"

#include <gtest/gtest.h>

#include "fixtures.h"
#include "harness/child.h"
#include "machine.h"

// The topology is loaded once in a process, so each machine gets a child of its own.
namespace ibx::test {
namespace {

Locality adapter(int number) { return locate_adapter("sim" + std::to_string(number % 4), ""); }

TEST(Topology, RanksFourAdaptersFromEachOfFourNodes) {
    for (int home = 0; home < 4; ++home) {
        Child([home](Pipe&) {
            const FourNodeMachine machine(stay_on_this_cpu(), home);
            const auto distance = [&](int step) { return distance_from_caller(adapter(home + step)); };
            EXPECT_LT(distance(0), distance_from_caller({}));
            EXPECT_LT(distance_from_caller({}), distance(1));
            EXPECT_EQ(distance(1), distance(3));
            EXPECT_LT(distance(1), distance(2));
        }).join();
    }
}

TEST(Topology, FindsAnAdapterOrElseItsInterface) {
    Child([](Pipe&) {
        const FourNodeMachine machine(0, 0);
        EXPECT_EQ(locate_adapter("sim2", "eth0").node, 2U);
        EXPECT_EQ(locate_adapter("sim2", "eth0").pci.value().text(), "0000:30:00.1");
        EXPECT_EQ(locate_adapter("rxe0", "eth3").node, 3U);
        EXPECT_FALSE(locate_adapter("rxe0", "lo").node || locate_adapter("rxe0", "lo").pci);
    }).join();
}

TEST(Placement, FollowsTheAdapterUnlessToldOtherwise) {
    Settings settings = Settings::defaults();
    EXPECT_EQ(Placement({3}, settings).node(), 3U);
    settings.numa_node = {NodeChoice::Kind::number, 0};
    EXPECT_EQ(Placement({3}, settings).node(), 0U);
    settings.numa_node = {NodeChoice::Kind::number, 1023};
    const LogCapture log;
    EXPECT_EQ(Placement({3}, settings).node(), 3U);
    EXPECT_EQ(log.lines_with("FI_IBX_NUMA_NODE=1023").size(), 1U);
}

TEST(Placement, ANodeThatCannotBeHadIsNoErrorAndLeavesPagesFar) {
    Rig rig({SIZE_MAX, SIZE_MAX}, Placement({1000}, Settings::defaults()));
    std::byte* buffer = map_pages(200);
    rig.cache.placement().bind(buffer, 200 * kPage);
    std::fill_n(buffer, 200 * kPage, std::byte{1});
    rig.cache.placement().move(buffer, 200 * kPage);
    run_near({1000});
    EXPECT_TRUE(rig.cache.register_exactly(buffer, 200 * kPage, Access::none));
    EXPECT_EQ(rig.count("far_bytes"), 200 * kPage);
    EXPECT_EQ(rig.count("near_bytes"), 0U);
}

} // namespace
} // namespace ibx::test
