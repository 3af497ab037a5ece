// For a guest that has been given exactly two huge pages. Any that ibx kept pinned would be missed.
#include <sys/mman.h>
#include <unistd.h>

#include "harness/harness.h"

namespace ibx::test {
namespace {

class LargePages : public testing::Test {
protected:
    static constexpr size_t kSize = 4 * kMiB, kMessage = 128 * kKiB;

    void SetUp() override {
        void* start =
            mmap(nullptr, kSize, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_HUGETLB, -1, 0);
        if (start == MAP_FAILED) GTEST_SKIP() << "it takes two free huge pages; see vm.nr_hugepages";
        memory = {static_cast<uint8_t*>(start), kSize};
    }
    void TearDown() override { munmap(memory.data(), memory.size()); }

    void transfer(uint64_t seed) {
        const Buffer from = memory.first(kMessage), to = memory.last(kMessage);
        fill(from, seed);
        Operation received = pair.b.receive(to, 0);
        pair.a.finish(pair.a.send(pair.to_b, from, 0));
        pair.b.finish(received);
        check_pattern(to, seed);
    }

    Pair pair;
    Buffer memory;
};

TEST_F(LargePages, CanBeDiscardedAndTouchedAgain) {
    transfer(1);
    check_system(madvise(memory.data(), memory.size(), MADV_DONTNEED));
    transfer(2);
    EXPECT_EQ(pair.b.statistic("direct_bytes"), 2 * kMessage);
}

TEST_F(LargePages, DoNotKeepAProcessFromForking) {
    transfer(1);
    const pid_t child = check_system(fork());
    if (child == 0) _exit(has_pattern(memory.first(kMessage), 1) ? 0 : 1);
    EXPECT_EQ(wait_for_exit(child), 0);
    transfer(2);
}

} // namespace
} // namespace ibx::test
