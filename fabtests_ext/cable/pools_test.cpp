// For one guest with GUEST_RAILS=2, where rxe0 lies on NUMA node 1 and rxe1 on node 0. Two guests would not
// do: they have one CPU each, and hwloc then places no adapter on a node.
#include "harness/harness.h"

#include <fstream>
#include <regex>
#include <set>

namespace ibx::test {
namespace {

using Nodes = std::set<int>;

// Where the pages lie for which this process has asked for a node.
Nodes nodes_of_pools() {
    const std::regex pages_on(" N([0-9]+)=");
    std::ifstream mappings("/proc/self/numa_maps");
    Nodes nodes;
    for (std::string line; std::getline(mappings, line);) {
        if (line.find(" prefer:") == std::string::npos) continue;
        for (std::sregex_iterator match(line.begin(), line.end(), pages_on), end; match != end; ++match)
            nodes.insert(std::stoi((*match)[1]));
    }
    return nodes;
}

void expect_pools(const char* devices, size_t rails, const Nodes& expected) {
    const Setting allowed("FI_IBX_DEVICES", devices);
    Pair pair;
    const char* last_rail = rails == 1 ? "rail0_bytes" : "rail1_bytes";
    wait_until("every rail has carried data", [&] {
        exchange(pair.a, pair.to_b, pair.b, kMiB);
        return pair.a.statistic(last_rail) + pair.b.statistic(last_rail) > 0;
    });
    EXPECT_EQ(nodes_of_pools(), expected);
}

TEST(Pools, OfTheFirstAdapterAloneLieOnItsNode) { expect_pools("rxe0", 1, {1}); }
TEST(Pools, OfTheSecondAdapterAloneLieOnItsNode) { expect_pools("rxe1", 1, {0}); }
TEST(Pools, OfTwoRailsLieOnBothNodes) { expect_pools(nullptr, 2, {0, 1}); }

} // namespace
} // namespace ibx::test
