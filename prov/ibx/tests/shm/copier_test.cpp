// Choosing how to copy, from made-up timings, and the copies themselves.

#include "link/shm/copier.h"

#include "link/shm/advisor.h"
#include "rig.h"

namespace ibx::test {
namespace {

using shm::Stores;

struct Paces {
    shm::Pace fill;
    shm::Pace drain;
};

class Advising : public testing::Test {
protected:
    void measure(size_t length, Paces ordinary, Paces non_temporal, shm::Pace kernel,
                 bool writer_is_busy = false) {
        const size_t frame = std::min(length, shm::kStreamFrame);
        for (int round = 0; round < 3; ++round) {
            advisor.note_writer(writer_is_busy);
            advisor.note_frame(length, frame, {ordinary.fill, Stores::ordinary}, ordinary.drain);
            advisor.note_writer(false);
            advisor.note_frame(length, frame, {non_temporal.fill, Stores::non_temporal}, non_temporal.drain);
            advisor.note_writer(false);
            advisor.note_zero_copy(length, kernel);
        }
    }

    bool advises_zero_copy(size_t length) const { return advisor.advice().zero_copy.holds(length); }

    shm::Advisor advisor;
};

TEST_F(Advising, TheStoresFollowTheCoresAndAStrayTimingChangesNothing) {
    measure(kMiB, {150, 140}, {55, 50}, 85);
    EXPECT_EQ(advisor.advice().stores_for(shm::kStreamFrame), Stores::non_temporal);
    EXPECT_EQ(advisor.advice().stores_for(4 * kKiB), Stores::ordinary) << "short frames are judged apart";
    advisor.note_frame(kMiB, shm::kStreamFrame, {UINT16_MAX, Stores::non_temporal}, UINT16_MAX);
    EXPECT_EQ(advisor.advice().stores_for(shm::kStreamFrame), Stores::non_temporal);
    measure(kMiB, {30, 30}, {55, 50}, 85);
    EXPECT_EQ(advisor.advice().stores_for(shm::kStreamFrame), Stores::ordinary);
}

TEST_F(Advising, TheKernelCopiesWhereFramesCannotOverlap) {
    measure(16 * kKiB, {150, 140}, {55, 50}, 85);
    measure(kMiB, {150, 140}, {55, 50}, 85);
    EXPECT_TRUE(advises_zero_copy(16 * kKiB)) << "one frame is filled, and only then drained";
    EXPECT_FALSE(advises_zero_copy(kMiB));
    EXPECT_FALSE(advises_zero_copy(64 * kKiB)) << "nothing is known of that length";

    measure(kMiB, {150, 140}, {55, 50}, 85, true);
    EXPECT_TRUE(advises_zero_copy(kMiB)) << "both cores have messages to take in";
    for (int later = 0; later < 2; ++later) measure(kMiB, {150, 140}, {55, 50}, 85);
    EXPECT_FALSE(advises_zero_copy(kMiB));
}

TEST(Copier, TriesTheOtherWayNowAndThenButNeverOneThatIsDenied) {
    const auto count_zero_copies = [](shm::Advice advice) {
        shm::Copier copier;
        size_t count = 0;
        for (int message = 0; message < 1024; ++message) count += copier.chooses_zero_copy(kMiB, advice);
        return count;
    };
    shm::Advice advice{.can_read = 1};
    EXPECT_EQ(count_zero_copies(advice), 32U);
    advice.settled.set(kMiB, true);
    EXPECT_EQ(count_zero_copies(advice), 4U);
    advice.zero_copy.set(kMiB, true);
    EXPECT_EQ(count_zero_copies(advice), 1020U);
    advice.can_read = 0;
    EXPECT_EQ(count_zero_copies(advice), 0U);
}

TEST(Copier, CopiesExactlyWithEitherStoresAtAnyAlignmentAndTimesBoth) {
    constexpr size_t kPage = 4096;
    const Bytes source = pattern(2 * kPage, 1);
    for (const Stores stores : {Stores::ordinary, Stores::non_temporal}) {
        shm::Copier copier;
        std::vector<Stores> tried;
        for (size_t ahead = 0; ahead < 300; ++ahead) {
            Bytes target = blank(4 * kPage), expected = target;
            const uint8_t* const from = &source[ahead / 2];
            const size_t at =
                (reinterpret_cast<uintptr_t>(from) - reinterpret_cast<uintptr_t>(target.data()) + ahead) %
                kPage;
            const size_t size = kLongFill + 13 * ahead;
            std::copy_n(from, size, &expected[at]);
            const shm::Trial trial =
                copier.fill(reinterpret_cast<std::byte*>(&target[at]),
                            reinterpret_cast<const std::byte*>(from), size, {.stores = {stores, stores}});
            ASSERT_TRUE(target == expected) << ahead;
            if (trial.fill != 0) tried.push_back(trial.stores);
        }
        EXPECT_EQ(tried, (std::vector{Stores::ordinary, Stores::non_temporal, Stores::ordinary,
                                      Stores::non_temporal}));
    }
}

} // namespace
} // namespace ibx::test
