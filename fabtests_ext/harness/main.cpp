#include "harness/harness.h"

#include <cstdio>

namespace ibx::test {
namespace {

class Watchdog : public testing::EmptyTestEventListener {
    void OnTestStart(const testing::TestInfo&) override { set_watchdog(long_run() ? 3600s : 3 * kPatience); }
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

} // namespace
} // namespace ibx::test

int main(int argc, char** argv) {
    setenv("FI_PROVIDER", "ibx", 0);
    setenv("FI_LOG_LEVEL", "warn", 0);
    setenv("FI_LOG_PROV", "ibx", 0);
    testing::InitGoogleTest(&argc, argv);
    ibx::test::start_nursery();
    testing::UnitTest::GetInstance()->listeners().Append(new ibx::test::Watchdog);
    testing::AddGlobalTestEnvironment(new ibx::test::LinkProof);
    return RUN_ALL_TESTS();
}
