#include "support/threads/turnstile.h"

#include <gtest/gtest.h>

#include <thread>

#include "support/threads/membarrier.h"

namespace ibx {
namespace {

bool is_favoured(Turnstile& turnstile) { return bool(Turnstile::Favoured(turnstile)); }

TEST(Turnstile, FavoursAThreadThatHasItToItself) {
    if (!can_fence_all_threads()) GTEST_SKIP() << "the kernel refuses membarrier";
    Turnstile turnstile;
    EXPECT_TRUE(Turnstile::Held(turnstile));
    EXPECT_TRUE(is_favoured(turnstile));
    std::thread([&] {
        EXPECT_FALSE(is_favoured(turnstile));
        EXPECT_TRUE(Turnstile::Held(turnstile));
        EXPECT_FALSE(is_favoured(turnstile)) << "after one pass";
    }).join();
    EXPECT_FALSE(is_favoured(turnstile));
    EXPECT_TRUE(turnstile.is_used_elsewhere());
    for (int pass = 0; pass < 2000; ++pass) EXPECT_TRUE(Turnstile::Held(turnstile));
    EXPECT_TRUE(is_favoured(turnstile));

    const Turnstile::Held held(turnstile);
    std::thread([&] { EXPECT_FALSE(Turnstile::Held(turnstile, std::try_to_lock)); }).join();
}

TEST(Turnstile, StopsFavouringAThreadThatAnotherKeepsInterrupting) {
    if (!can_fence_all_threads()) GTEST_SKIP() << "the kernel refuses membarrier";
    Turnstile turnstile;
    int revocations = 0;
    for (int round = 0; round < 20; ++round) {
        for (int pass = 0; pass < 5000; ++pass) const Turnstile::Held held(turnstile);
        revocations += is_favoured(turnstile);
        std::thread([&] { const Turnstile::Held held(turnstile); }).join();
    }
    EXPECT_EQ(revocations, 4) << "the first favour, and those after 1,024, 2,048 and 4,096 passes";
}

TEST(Turnstile, LetsOneThreadInAtATimeWhileTheFavourMoves) {
    constexpr long kBursts = 100, kPasses = 3000, kThreads = 3;
    Turnstile turnstile;
    long total = 0;
    {
        std::jthread threads[kThreads];
        for (std::jthread& thread : threads) {
            thread = std::jthread([&] {
                for (long pass = 0; pass < kBursts * kPasses; ++pass) {
                    const Turnstile::Held held(turnstile);
                    const long before = total;
                    if (pass % kPasses == 0) std::this_thread::sleep_for(std::chrono::microseconds(50));
                    total = before + 1;
                }
            });
        }
    }
    EXPECT_EQ(total, kThreads * kBursts * kPasses);
}

} // namespace
} // namespace ibx
