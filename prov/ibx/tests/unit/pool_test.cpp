#include "support/pool.h"

#include <gtest/gtest.h>

#include <set>

namespace ibx {
namespace {

TEST(Pool, TrimsWhatIsUnusedAndNeverAnswersToAnOldName) {
    constexpr size_t kCount = 10'000;
    Pool<Pooled> pool;
    std::vector<Pooled*> taken;
    std::vector<std::pair<uint32_t, uint32_t>> old_names;
    for (size_t i = 0; i < kCount; ++i) taken.push_back(&pool.take());
    Pooled* const kept = taken[kCount - 2000];
    for (Pooled* item : taken) {
        if (item == kept) continue;
        old_names.emplace_back(item->index, item->generation);
        pool.give_back(*item);
    }
    EXPECT_FALSE(pool.trim()) << "it has only just grown";
    EXPECT_TRUE(pool.trim());
    EXPECT_FALSE(pool.trim());

    std::set<uint32_t> indices{kept->index};
    for (size_t i = 0; i < kCount; ++i) {
        Pooled& item = pool.take();
        ASSERT_TRUE(indices.insert(item.index).second);
        ASSERT_EQ(pool.find(item.index, item.generation), &item);
    }
    EXPECT_EQ(pool.find(kept->index, kept->generation), kept);
    for (const auto& [index, generation] : old_names) ASSERT_EQ(pool.find(index, generation), nullptr);
}

} // namespace
} // namespace ibx
