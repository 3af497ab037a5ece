#include "harness/harness.h"

#include <cstdio>

namespace ibx::test {
namespace {

class Watchdog : public testing::EmptyTestEventListener {
    void OnTestStart(const testing::TestInfo&) override { set_watchdog(long_run() ? 3600s : 3 * kPatience); }
};

class PlacementSeeder : public testing::EmptyTestEventListener {
    void OnTestStart(const testing::TestInfo& test) override {
        seed_placements(std::hash<std::string>()(test.name()));
    }
};

// With IBX_TEST_GPU_PATHS, a run counts only if the paths that it names carried GPU memory, and no other did.
class GpuPathProof : public testing::Environment {
    void TearDown() override {
        const std::string wanted = variable("IBX_TEST_GPU_PATHS");
        for (const auto& [statistic, bytes] : bytes_on_gpu_paths()) {
            std::printf("%s: %lu\n", statistic.c_str(), bytes);
            if (wanted.empty()) continue;
            EXPECT_EQ(bytes > 0, wanted.find(statistic) != std::string::npos) << statistic;
        }
    }
};

// With IBX_TEST_NEEDS_TRAFFIC=1, a run counts only if the link it was meant for carried frames.
class LinkProof : public testing::Environment {
    void TearDown() override {
        std::printf("FI_IBX_LINK=%s carried %lu frames\n", variable("FI_IBX_LINK").c_str(),
                    frames_on_chosen_link());
        if (variable("IBX_TEST_NEEDS_TRAFFIC") != "1") return;
        EXPECT_GT(frames_on_chosen_link(), 0U);
    }
};

// A word in a suite's name says where it applies. The rest are left out, and the run says so.
void leave_out_what_does_not_apply() {
    const std::pair<const char*, bool> applies[] = {
        {"*OnVerbs*.*", on_verbs()},
        {"CostOnVerbs.*:RmaOnVerbsBetweenProcesses.*", !on_datagrams()},
        {"*OnShm*.*", on_shm()},
        {"*OverTheNetwork*.*", !on_shm()},
        {"*Processes*.*", !on_simulator()},
        {"*Huge*.*", long_run()}};
    std::string filter = GTEST_FLAG_GET(filter);
    for (const auto& [suites, wanted] : applies)
        if (!wanted) filter.append(filter.find('-') == std::string::npos ? "-" : ":").append(suites);
    GTEST_FLAG_SET(filter, filter);
}

// Starting libfabric is slow, so children inherit that work, unless it would open an adapter for them.
void start_libfabric_for_children() {
    if (variable("FI_IBX_LINK") != "shm") return;
    fi_param* parameters = nullptr;
    int count = 0;
    if (fi_getparams(&parameters, &count) == 0) fi_freeparams(parameters);
}

} // namespace
} // namespace ibx::test

int main(int argc, char** argv) {
    setenv("FI_PROVIDER", "ibx", 0);
    testing::InitGoogleTest(&argc, argv);
    ibx::test::leave_out_what_does_not_apply();
    ibx::test::start_libfabric_for_children();
    ibx::test::start_nursery();
    ibx::test::confine_if_asked();
    testing::UnitTest::GetInstance()->listeners().Append(new ibx::test::Watchdog);
    testing::AddGlobalTestEnvironment(new ibx::test::LinkProof);
    if (ibx::test::places_buffers()) {
        testing::UnitTest::GetInstance()->listeners().Append(new ibx::test::PlacementSeeder);
        testing::AddGlobalTestEnvironment(new ibx::test::GpuPathProof);
    }
    return RUN_ALL_TESTS();
}
