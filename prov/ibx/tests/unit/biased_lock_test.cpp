#include "support/threads/biased_lock.h"

#include <gtest/gtest.h>

#include <thread>

namespace ibx {
namespace {

TEST(BiasedLock, TheOwnerAndAVisitorAreNeverInsideTogether) {
    for (const bool biased : {true, false}) {
        constexpr long kVisits = 300;
        BiasedLock lock(biased);
        long total = 0;
        long entries = 0;
        std::atomic<bool> visiting = true;
        std::thread visitor([&] {
            for (long visit = 0; visit < kVisits; ++visit) {
                const BiasedLock::AnyThread held(lock);
                const long before = total;
                std::this_thread::yield();
                total = before + 1;
            }
            visiting = false;
        });
        for (; visiting; ++entries) {
            const BiasedLock::Owner held(lock);
            ++total;
        }
        visitor.join();
        EXPECT_EQ(total, entries + kVisits);
    }
}

} // namespace
} // namespace ibx
