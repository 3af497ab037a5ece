#include "memory/buffer_pool.h"

#include <gtest/gtest.h>

#include <cstring>

#include "fixtures.h"
#include "harness/environment.h"
#include "support/failure.h"

namespace ibx::test {
namespace {

size_t take_all(BufferPool& pool) {
    size_t count = 0;
    while (pool.take()) ++count;
    return count;
}

TEST(Pool, StartsSmallAndGrowsWithRegisteredBuffersThatDoNotOverlap) {
    Rig rig;
    BufferPool pool(rig.cache, {"buffers", 1000, 4});
    EXPECT_EQ(rig.registrar.pinned_bytes, kPage);
    std::vector<PoolBuffer*> taken;
    for (int i = 0; i < 500; ++i) {
        PoolBuffer* buffer = taken.emplace_back(pool.take());
        const auto& pinned = rig.registrar.live.at(buffer->keys.local);
        EXPECT_TRUE(
            PageRange::around(pinned.start, pinned.size).contains(PageRange::around(buffer->data, 1000)));
        std::memset(buffer->data, i, 1000);
    }
    EXPECT_LT(rig.registrar.attempts, 25U);
    for (size_t i = 0; i < taken.size(); ++i) {
        EXPECT_TRUE(taken[i]->data[0] == std::byte(i) && taken[i]->data[999] == std::byte(i));
    }
    pool.give(taken[7]);
    EXPECT_EQ(pool.take(), taken[7]);
}

TEST(Pool, ALargeOneGrowsByAlignedHugePages) {
    constexpr size_t kHugePage = 2 << 20;
    Rig rig;
    BufferPool pool(rig.cache, {"buffers", 9000, 16});
    while (rig.registrar.pinned_bytes < 4 * kHugePage) pool.take();
    const auto& last = rig.registrar.live.rbegin()->second;
    EXPECT_EQ(last.size, kHugePage);
    EXPECT_EQ(reinterpret_cast<uintptr_t>(last.start) % kHugePage, 0U);
}

TEST(Pool, EvictsTheCacheAndTakesWhatTheLimitLeaves) {
    Rig rig;
    rig.registrar.limit = 21 * kPage;
    BufferPool pool(rig.cache, {"test buffers", kPage, 8});
    rig.hits(map_pages(10), 10 * kPage);
    const LogCapture log;
    EXPECT_EQ(take_all(pool), 21U);

    const uint32_t attempts = rig.registrar.attempts;
    for (int i = 0; i < 3000; ++i) ASSERT_EQ(pool.take(), nullptr);
    EXPECT_LT(rig.registrar.attempts - attempts, 20U);
    EXPECT_EQ(log.lines_with("21 test buffers").size(), 1U);

    rig.registrar.limit = SIZE_MAX;
    for (int i = 0; i < 2000; ++i) pool.take();
    EXPECT_GT(pool.capacity(), 21U);
}

TEST(Pool, SaysWhatItNeedsToStart) {
    Rig rig;
    rig.registrar.limit = kPage;
    try {
        const BufferPool pool(rig.cache, {"receive buffers", kPage, 16});
        FAIL();
    } catch (const Failure& failure) {
        EXPECT_EQ(failure.code(), FI_ENOMEM);
        EXPECT_TRUE(std::strstr(failure.what(), "receive buffers: cannot register 64 KiB")) << failure.what();
        EXPECT_TRUE(std::strstr(failure.what(), "ulimit -l")) << failure.what();
    }
}

} // namespace
} // namespace ibx::test
