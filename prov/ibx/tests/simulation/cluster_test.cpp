// IBX_SEEDS=N runs that many seeds, starting at IBX_FIRST_SEED.
#include "simulation/cluster.h"

namespace ibx::simulation {
namespace {

TEST(WholeSystem, KeepsItsPromises) {
    const uint64_t first = number_from("IBX_FIRST_SEED", 1);
    const uint64_t count = number_from("IBX_SEEDS", long_run() ? 10'000 : 200);
    Summary total{};
    for (uint64_t seed = first; seed < first + count; ++seed) {
        set_watchdog(120s);
        const std::string replay = "IBX_FIRST_SEED=" + std::to_string(seed) + " IBX_SEEDS=1";
        // A broken rule of the adapter aborts, so the seed is named beforehand.
        std::fprintf(stderr, "running %s\n", replay.c_str());
        Summary summary{};
        ASSERT_NO_THROW(summary = simulate(seed)) << "replay with " << replay;
        ASSERT_FALSE(HasFailure()) << "replay with " << replay;
        mix(total.digest, summary.digest);
        total.operations += summary.operations;
        total.faults += summary.faults;
    }
    std::printf("%lu seeds, %zu operations, %zu faults, digest %016lx\n", count, total.operations,
                total.faults, total.digest);
}

// Seeds beyond the usual ones that have shown a fault.
TEST(WholeSystem, KeepsThemInRareCases) {
    for (const uint64_t seed : {1647, 1745, 3410, 9050, 9266})
        EXPECT_NO_THROW(simulate(seed)) << "seed " << seed;
}

TEST(WholeSystem, ReplaysExactly) {
    constexpr uint64_t kSeeds = 6;
    std::vector<uint64_t> digests;
    for (uint64_t seed = 0; seed < kSeeds; ++seed) digests.push_back(simulate(seed).digest);
    for (uint64_t seed = kSeeds; seed-- > 0;)
        EXPECT_EQ(simulate(seed).digest, digests[seed]) << "seed " << seed;
    EXPECT_EQ(std::set(digests.begin(), digests.end()).size(), kSeeds);
}

} // namespace
} // namespace ibx::simulation
