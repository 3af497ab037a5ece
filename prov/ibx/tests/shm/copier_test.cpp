#include "link/shm/copier.h"

#include "rig.h"

namespace ibx::test {
namespace {

void note(shm::Copier& copier, std::initializer_list<int> nanoseconds, int rounds = 10) {
    while (rounds-- > 0) {
        for (const int latency : nanoseconds) copier.note_line_latency(Duration(latency));
    }
}

TEST(Copier, FollowsTheReaderAndIgnoresStrayTimings) {
    const std::atomic<uint32_t> latency_probe = 0;
    shm::Copier copier(latency_probe);
    EXPECT_FALSE(copier.reader_is_far());
    note(copier, {130, 0, 0, 0});
    EXPECT_TRUE(copier.reader_is_far());
    note(copier, {30, 30, 30, 50'000});
    EXPECT_FALSE(copier.reader_is_far());
}

TEST(Copier, CopiesExactlyForAFarReaderAtAnyAlignment) {
    const std::atomic<uint32_t> latency_probe = 0;
    shm::Copier copier(latency_probe);
    note(copier, {130});
    const Bytes source = pattern(3 * kLongFill, 1);
    for (size_t offset = 0; offset < 130; ++offset) {
        const size_t size = offset % 10 ? kLongFill + 7 * offset : offset;
        Bytes target = blank(source.size()), expected = target;
        std::copy_n(&source[offset / 2], size, &expected[offset]);
        copier.copy(reinterpret_cast<std::byte*>(&target[offset]),
                    reinterpret_cast<const std::byte*>(&source[offset / 2]), size);
        ASSERT_TRUE(target == expected) << offset;
    }
    EXPECT_TRUE(copier.reader_is_far());
}

} // namespace
} // namespace ibx::test
