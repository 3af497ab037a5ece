// The cache as an application meets it. These run on the simulated adapter and on a kernel's.
#include <sys/mman.h>
#include <sys/syscall.h>

#include <cstdlib>
#include <mutex>
#include <random>

#include "harness/harness.h"
#include "harness/system_calls.h"

namespace ibx::test {
namespace {

constexpr size_t kPage = 4 * kKiB;

Buffer as_buffer(void* start, size_t size) {
    require(start != MAP_FAILED, "the mapping succeeds");
    return {static_cast<uint8_t*>(start), size};
}

Buffer map(size_t size, void* at = nullptr, int kind = MAP_PRIVATE) {
    const int flags = kind | MAP_ANONYMOUS | (at ? MAP_FIXED : 0);
    return as_buffer(mmap(at, size, PROT_READ | PROT_WRITE, flags, -1, 0), size);
}

void transfer(Pair& pair, Buffer from, Buffer to, uint64_t seed) {
    const size_t size = std::min(from.size(), to.size());
    fill(from, seed);
    fill(to, ~seed);
    Operation received = pair.b.receive(to.first(size), 0);
    pair.a.finish(pair.a.send(pair.to_b, from.first(size), 0));
    pair.b.finish(received);
    check_pattern(to.first(size), seed);
}

// Mappings that pass from thread to thread, so that each unmaps what the other's domains have cached.
class Shelf {
public:
    Shelf() {
        for (int i = 0; i < 6; ++i) put(map(8 * kPage));
    }
    ~Shelf() {
        for (const Buffer buffer : buffers_) munmap(buffer.data(), buffer.size());
    }

    void put(Buffer buffer) {
        const std::lock_guard lock(mutex_);
        buffers_.push_back(buffer);
    }

    Buffer take(size_t choice) {
        const std::lock_guard lock(mutex_);
        std::swap(buffers_[choice % buffers_.size()], buffers_.back());
        const Buffer buffer = buffers_.back();
        buffers_.pop_back();
        return buffer;
    }

private:
    std::mutex mutex_;
    std::vector<Buffer> buffers_;
};

Buffer disturb(Buffer buffer, std::mt19937_64& random) {
    uint8_t* const some_page = buffer.data() + random() % (buffer.size() / kPage) * kPage;
    const size_t new_size = (4 + random() % 8) * kPage;
    switch (random() % 8) {
        case 0:
            check_system(munmap(buffer.data(), buffer.size()));
            return map(buffer.size());
        case 1:
            return map(buffer.size(), buffer.data());
        case 2:
            check_system(madvise(some_page, kPage, MADV_DONTNEED));
            return buffer;
        case 3:
            return as_buffer(mremap(buffer.data(), buffer.size(), new_size, MREMAP_MAYMOVE), new_size);
        case 4: {
            const Buffer other = map(buffer.size());
            const int onto = MREMAP_MAYMOVE | MREMAP_FIXED;
            return as_buffer(mremap(other.data(), other.size(), other.size(), onto, buffer.data()),
                             other.size());
        }
        default:
            return buffer;
    }
}

void churn(Shelf& shelf, uint64_t seed) {
    std::mt19937_64 random(seed);
    Pair pair;
    for (size_t round = 0; round < scaled(80, 600, 30000); ++round) {
        const Buffer from = disturb(shelf.take(random()), random), to = disturb(shelf.take(random()), random);
        transfer(pair, from.subspan(random() % kPage), to.subspan(random() % kPage), random());
        shelf.put(from);
        shelf.put(to);
    }
    for (const char* name : {"direct_bytes", "cache_hits", "cache_invalidations"}) {
        EXPECT_GT(total(pair, name), 0U) << name;
    }
    EXPECT_EQ(total(pair, "copied_bytes"), 0U);
}

class Registrations : public testing::Test {
    Setting eager_{"FI_IBX_EAGER_LIMIT", "1k"}, direct_{"FI_IBX_DIRECT_LIMIT", "0"};
};

TEST_F(Registrations, NoStaleBytesWhileTwoThreadsMapUnmapRemapAndDiscard) {
    uint64_t seed = testing::GTEST_FLAG(random_seed);
    for (const char* mode : {"read", "write"}) {
        const Setting rendezvous("FI_IBX_RENDEZVOUS", mode);
        Shelf shelf;
        in_threads(2, [&](size_t thread) { churn(shelf, seed + thread); });
        seed += 2;
    }
}

TEST_F(Registrations, NoStaleBytesFromMallocAndFree) {
    Pair pair;
    for (uint64_t round = 0; round < 20; ++round) {
        Bytes from((round % 4 + 1) * 100 * kKiB), to(from.size());
        transfer(pair, from, to, round);
    }
}

TEST_F(Registrations, NoStaleBytesAfterAHoleIsPunchedInSharedMemory) {
    Pair pair;
    const Buffer from = map(16 * kPage, nullptr, MAP_SHARED), to = map(16 * kPage);
    transfer(pair, from, to, 1);
    check_system(madvise(from.data(), from.size(), MADV_REMOVE));
    transfer(pair, from, to, 2);
    EXPECT_EQ(pair.a.statistic("registrations"), 2U);
}

TEST_F(Registrations, OneBufferSentManyTimesIsRegisteredOnce) {
    const size_t count = scaled(10, 1000, 1000);
    Pair pair;
    const Buffer from = map(kMiB), to = map(kMiB);
    transfer(pair, from, to, 1);
    for (size_t i = 1; i < count; ++i) {
        Operation received = pair.b.receive(to, 0);
        pair.a.finish(pair.a.send(pair.to_b, from, 0));
        pair.b.finish(received);
    }
    EXPECT_EQ(pair.b.statistic("direct_bytes"), count * kMiB);
    for (const Node* node : {&pair.a, &pair.b}) {
        EXPECT_EQ(node->statistic("registrations"), 1U);
        EXPECT_EQ(node->statistic("cache_hits"), count - 1);
    }
}

TEST_F(Registrations, TheCacheCanBeTurnedOff) {
    for (const auto& [name, value] : {std::pair{"FI_MR_CACHE_MONITOR", "disabled"},
                                      {"FI_MR_CACHE_MAX_COUNT", "0"},
                                      {"FI_MR_CACHE_MAX_SIZE", "4096"}}) {
        const Setting off(name, value);
        Pair pair;
        const Buffer from = map(8 * kPage), to = map(8 * kPage);
        for (uint64_t seed : {1, 2, 3}) transfer(pair, from, to, seed);
        EXPECT_EQ(pair.a.statistic("registrations"), 3U) << name;
    }
}

constexpr size_t kCopyLimit = 64 * kKiB;

TEST(UncachedMemory, IsCopiedUpToTheLimitOnEitherSide) {
    for (const char* mode : {"read", "write"}) {
        const Setting rendezvous("FI_IBX_RENDEZVOUS", mode);
        Pair pair;
        const Buffer shared = map(2 * kCopyLimit, nullptr, MAP_SHARED), own = map(2 * kCopyLimit);
        transfer(pair, shared.first(kCopyLimit), own, 1);
        EXPECT_EQ(pair.a.statistic("registrations"), 0U) << mode;
        const uint64_t before = pair.b.statistic("registrations");
        transfer(pair, own.first(kCopyLimit), shared, 2);
        EXPECT_EQ(pair.b.statistic("registrations"), before) << mode;
        EXPECT_EQ(pair.b.statistic("copied_bytes"), 2 * kCopyLimit) << mode;

        transfer(pair, shared.first(kCopyLimit + 1), own, 3);
        transfer(pair, own.first(kCopyLimit + 1), shared, 4);
        transfer(pair, own.first(kCopyLimit), own.last(kCopyLimit), 5);
        EXPECT_EQ(pair.b.statistic("copied_bytes"), 2 * kCopyLimit) << mode;
    }
}

TEST(UncachedMemory, MovesDirectlyFromALimitThatTheUserSets) {
    const Setting direct("FI_IBX_DIRECT_LIMIT", "32k");
    Pair pair;
    transfer(pair, map(32 * kKiB, nullptr, MAP_SHARED), map(32 * kKiB, nullptr, MAP_SHARED), 1);
    EXPECT_EQ(pair.b.statistic("direct_bytes"), 32 * kKiB);
}

TEST(UncachedMemory, IsAllThereIsWithoutUserfaultfd) {
    Child([](Pipe&) {
        deny_call(SYS_userfaultfd);
        const LogCapture log;
        Pair pair;
        const Buffer from = map(2 * kCopyLimit), to = map(2 * kCopyLimit);
        transfer(pair, from.first(kCopyLimit), to, 1);
        EXPECT_EQ(total(pair, "registrations"), 0U);
        transfer(pair, from, to, 2);
        EXPECT_EQ(pair.b.statistic("direct_bytes"), 2 * kCopyLimit);
    }).join();
}

// There are more requests at once than bounce buffers.
TEST(UncachedMemory, StaysOneSidedThroughBounceBuffers) {
    constexpr size_t kCount = 80, kSize = 5000;
    Pair pair;
    pair.warm_up();
    const Buffer shared = map(kCount * kSize, nullptr, MAP_SHARED), window = map(shared.size());
    const Region region = pair.b.expose(window);

    fill(shared.first(kCopyLimit), 1);
    pair.a.finish(pair.a.write(pair.to_b, shared.first(kCopyLimit), region.remote, FI_DELIVERY_COMPLETE));
    check_pattern(window.first(kCopyLimit), 1);
    pair.a.finish(pair.a.read(pair.to_b, shared.last(kCopyLimit), region.remote));
    check_pattern(shared.last(kCopyLimit), 1);
    EXPECT_EQ(pair.a.statistic("registrations"), 0U);

    fill(window, 2);
    std::vector<Operation> reads;
    for (size_t offset = 0; offset < shared.size(); offset += kSize)
        reads.push_back(pair.a.read(pair.to_b, shared.subspan(offset, kSize), region.remote + offset));
    for (Operation read : reads) pair.a.finish(read);
    check_pattern(shared, 2);
    EXPECT_EQ(pair.a.statistic("one_sided_ops"), kCount + 2);
    EXPECT_EQ(pair.b.statistic("served_rma_ops"), 0U);
}

} // namespace
} // namespace ibx::test
