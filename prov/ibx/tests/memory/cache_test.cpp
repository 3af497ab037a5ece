#include <gtest/gtest.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/shm.h>
#include <sys/syscall.h>

#include <linux/userfaultfd.h>

#include <cstring>
#include <thread>

#include "fixtures.h"
#include "harness/environment.h"
#include "harness/system_calls.h"
#include "memory/unmap_monitor.h"
#include "support/failure.h"

namespace ibx::test {
namespace {

using Lease = RegistrationCache::Lease;
static_assert(sizeof(Lease) == sizeof(void*));

TEST(Cache, RegistersABufferOnce) {
    Rig rig;
    std::byte* buffer = map_pages(256);
    EXPECT_FALSE(rig.hits(buffer, 256 * kPage));
    for (size_t i = 0; i < 1000; ++i) ASSERT_TRUE(rig.hits(buffer + i, 256 * kPage - 2 * i));
    EXPECT_EQ(rig.count("registrations"), 1U);
    EXPECT_EQ(rig.count("cache_hits"), 1000U);
    EXPECT_EQ(rig.count("near_bytes"), 256 * kPage);
}

TEST(Cache, AHitCoversTheRangeAndTheRights) {
    Rig rig;
    std::byte* buffer = map_pages(8);
    rig.hits(buffer + kPage, 2 * kPage);
    EXPECT_FALSE(rig.hits(buffer + kPage, 2 * kPage, Access::local_write));
    EXPECT_FALSE(rig.hits(buffer + kPage, 2 * kPage + 1));
    EXPECT_FALSE(rig.hits(buffer + kPage - 1, kPage));
    EXPECT_FALSE(rig.hits(buffer, 8 * kPage));
    EXPECT_EQ(rig.registrar.live.size(), 2U) << "the entries that it contains make way";
}

TEST(Cache, BuffersThatShareAPageBothStay) {
    Rig rig;
    std::byte* buffer = map_pages(5);
    rig.hits(buffer, 10000);
    rig.hits(buffer + 10000, 10000);
    EXPECT_TRUE(rig.hits(buffer, 10000));
    EXPECT_TRUE(rig.hits(buffer + 10000, 10000));
    madvise(buffer + 2 * kPage, kPage, MADV_DONTNEED);
    rig.cache.service();
    EXPECT_EQ(rig.registrar.pinned_bytes, 0U);
}

TEST(Cache, NoticesEveryWayOfLosingAPage) {
    const std::pair<const char*, void (*)(std::byte*)> ways[] = {
        {"munmap", [](std::byte* page) { munmap(page, kPage), map_pages(1, page); }},
        {"raw munmap", [](std::byte* page) { syscall(SYS_munmap, page, kPage), map_pages(1, page); }},
        {"MAP_FIXED", [](std::byte* page) { map_pages(1, page); }},
        {"MADV_DONTNEED", [](std::byte* page) { madvise(page, kPage, MADV_DONTNEED); }},
        {"MADV_FREE", [](std::byte* page) { madvise(page, kPage, MADV_FREE); }},
        {"mremap onto",
         [](std::byte* page) { mremap(map_pages(1), kPage, kPage, MREMAP_MAYMOVE | MREMAP_FIXED, page); }},
        {"MREMAP_DONTUNMAP",
         [](std::byte* page) { mremap(page, kPage, kPage, MREMAP_MAYMOVE | MREMAP_DONTUNMAP, nullptr); }},
    };
    for (const auto& [name, lose] : ways) {
        Rig rig;
        std::byte* buffer = map_pages(9);
        for (size_t first : {0, 3, 6}) rig.hits(buffer + first * kPage, 3 * kPage);
        lose(buffer + 4 * kPage);
        EXPECT_FALSE(rig.hits(buffer + 3 * kPage, 3 * kPage)) << name;
        EXPECT_TRUE(rig.hits(buffer + 3 * kPage, 3 * kPage)) << name;
        EXPECT_TRUE(rig.hits(buffer, 3 * kPage) && rig.hits(buffer + 6 * kPage, 3 * kPage)) << name;
    }
}

TEST(Cache, AWatchedMappingCanStillGrow) {
    Rig rig;
    std::byte* buffer = map_pages(16);
    rig.hits(buffer + 4 * kPage, kPage);
    EXPECT_NE(mremap(buffer, 16 * kPage, 4096 * kPage, MREMAP_MAYMOVE), MAP_FAILED);
}

TEST(Cache, TheKernelCanStillWriteToAbsentWatchedPages) {
    Rig rig;
    std::byte* buffer = map_pages(16);
    rig.hits(buffer, kPage);
    EXPECT_EQ(syscall(SYS_getrandom, buffer + 8 * kPage, 16, 0), 16);
}

TEST(Cache, AnEntryInUseOutlivesItsInvalidation) {
    Rig rig;
    std::byte* buffer = map_pages(1);
    Lease old = rig.cache.acquire(buffer, kPage, Access::none);
    map_pages(1, buffer);
    const Lease fresh = rig.cache.acquire(buffer, kPage, Access::none);
    EXPECT_NE(old.keys().local, fresh.keys().local);
    EXPECT_EQ(rig.registrar.live.size(), 2U);
    old = {};
    EXPECT_EQ(rig.registrar.live.size(), 1U);
}

TEST(Cache, FallingBehindTheJournalForgetsEverything) {
    Rig rig;
    std::byte* buffer = map_pages(2);
    rig.hits(buffer, kPage);
    madvise(buffer, kPage, MADV_DONTNEED);
    for (size_t i = 0; i < UnmapMonitor::kJournalLength; ++i) madvise(buffer + kPage, kPage, MADV_DONTNEED);
    EXPECT_FALSE(rig.hits(buffer, kPage));
}

TEST(Cache, MemoryThatCannotBeWatchedIsRegisteredForOneLease) {
    const UniqueFd file(memfd_create("file", 0)), rival = open_userfaultfd();
    ASSERT_EQ(ftruncate(file.get(), kPage), 0);
    const int segment = shmget(IPC_PRIVATE, kPage, 0600);
    void* attached = shmat(segment, nullptr, 0);
    shmctl(segment, IPC_RMID, nullptr);
    std::byte* taken = map_pages(1);
    uffdio_register claim{.range = {reinterpret_cast<uintptr_t>(taken), kPage},
                          .mode = UFFDIO_REGISTER_MODE_WP};
    ASSERT_EQ(ioctl(rival.get(), UFFDIO_REGISTER, &claim), 0);

    Rig rig;
    for (void* buffer :
         {mmap(nullptr, kPage, PROT_READ, MAP_SHARED | MAP_ANONYMOUS, -1, 0),
          mmap(nullptr, kPage, PROT_READ, MAP_SHARED, file.get(), 0),
          mmap(nullptr, kPage, PROT_READ, MAP_PRIVATE, file.get(), 0), attached, static_cast<void*>(taken)}) {
        EXPECT_FALSE(rig.hits(buffer, kPage));
        EXPECT_EQ(rig.registrar.pinned_bytes, 0U);
    }
}

TEST(Cache, KeepsToItsLimitsAndEvictsTheLeastRecentlyUsed) {
    for (const CacheLimits limits : {CacheLimits{2 * kPage, 100}, CacheLimits{SIZE_MAX, 2}}) {
        Rig rig(limits);
        std::byte* buffer = map_pages(3);
        for (size_t page : {0, 1, 0, 2}) rig.hits(buffer + page * kPage, kPage);
        EXPECT_EQ(rig.registrar.pinned_bytes, 2 * kPage);
        const Lease first = rig.cache.acquire(buffer, kPage, Access::remote_read);
        const Lease third = rig.cache.acquire(buffer + 2 * kPage, kPage, Access::remote_read);
        EXPECT_EQ(rig.count("registrations"), 3U);
        EXPECT_FALSE(rig.hits(buffer + kPage, kPage)) << "full of busy entries, it still gives a lease";
        EXPECT_EQ(rig.registrar.pinned_bytes, 2 * kPage);
    }
}

TEST(Cache, HonoursLibfabricsVariables) {
    const Setting size("FI_MR_CACHE_MAX_SIZE", "1048576"), count("FI_MR_CACHE_MAX_COUNT", "7");
    EXPECT_EQ(CacheLimits::from_environment().bytes, 1048576U);
    EXPECT_EQ(CacheLimits::from_environment().count, 7U);
    const Setting monitor("FI_MR_CACHE_MONITOR", "disabled");
    Rig rig(CacheLimits::from_environment());
    rig.hits(map_pages(1), kPage);
    EXPECT_EQ(rig.registrar.pinned_bytes, 0U);
    const Setting bad("FI_MR_CACHE_MAX_COUNT", "many");
    EXPECT_THROW(CacheLimits::from_environment(), Failure);
}

TEST(Cache, UnderALowLimitItEvictsRetriesAndThenWarnsOnce) {
    Rig rig;
    rig.registrar.limit = 4 * kPage;
    std::byte* buffer = map_pages(16);
    const LogCapture log;
    for (size_t first : {0, 2, 4}) rig.hits(buffer + first * kPage, 2 * kPage);
    EXPECT_TRUE(rig.hits(buffer + 2 * kPage, 2 * kPage)) << "no more is evicted than needed";
    EXPECT_TRUE(rig.cache.register_exactly(buffer + 8, 3 * kPage, Access::remote_write));
    EXPECT_EQ(log.text(), "");
    for (int i = 0; i < 3; ++i) EXPECT_FALSE(rig.cache.acquire(buffer, 16 * kPage, Access::none));
    EXPECT_EQ(log.lines_with("ulimit -l").size(), 1U);
}

TEST(Cache, ABadAddressEvictsNothing) {
    Rig rig;
    std::byte* buffer = map_pages(2);
    rig.hits(buffer, kPage);
    rig.registrar.limit = kPage;
    rig.registrar.error = EFAULT;
    EXPECT_FALSE(rig.cache.acquire(buffer + kPage, kPage, Access::none));
    EXPECT_FALSE(rig.cache.acquire(buffer, SIZE_MAX - kPage, Access::none));
    EXPECT_TRUE(rig.hits(buffer, kPage));
}

TEST(Cache, AnExactRegistrationBypassesIt) {
    Rig rig;
    std::byte* buffer = map_pages(1);
    rig.hits(buffer, kPage);
    {
        const Registration region = rig.cache.register_exactly(buffer + 8, 100, Access::remote_read);
        EXPECT_EQ(rig.registrar.live.at(region.keys().remote).start, buffer + 8);
        EXPECT_EQ(rig.registrar.live.at(region.keys().remote).size, 100U);
    }
    EXPECT_EQ(rig.registrar.live.size(), 1U);
}

TEST(Cache, DeclinesOnlyWhatItCannotKeep) {
    constexpr auto kDecline = RegistrationCache::IfUncached::decline;
    Rig rig;
    void* shared = mmap(nullptr, kPage, PROT_READ, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    EXPECT_FALSE(rig.cache.acquire(shared, kPage, Access::none, kDecline));
    EXPECT_TRUE(rig.cache.acquire(map_pages(1), kPage, Access::none, kDecline));
    EXPECT_EQ(rig.count("declined_registrations"), 1U);
    EXPECT_EQ(rig.registrar.attempts, 1U);
}

TEST(Cache, BounceBuffersAreReusedBoundedAndGivenUpUnderALowLimit) {
    constexpr size_t kMost = RegistrationCache::kMostBounceBuffers;
    Rig rig;
    for (int round = 0; round < 2; ++round) {
        std::vector<Lease> lent;
        while (Lease lease = rig.cache.lend_bounce_buffer()) lent.push_back(std::move(lease));
        EXPECT_EQ(lent.size(), kMost);
    }
    EXPECT_EQ(rig.registrar.attempts, kMost);
    EXPECT_EQ(rig.count("pool_bytes"), rig.registrar.pinned_bytes);
    const Lease busy = rig.cache.lend_bounce_buffer();
    rig.registrar.limit = rig.registrar.pinned_bytes;
    EXPECT_FALSE(rig.hits(map_pages(1), kPage));
    EXPECT_EQ(rig.registrar.pinned_bytes, RegistrationCache::kCopyLimit + kPage);
}

// The kernel hands out an address again before it reports that the address was unmapped.
TEST(CacheThreads, AnAddressReusedDuringAnotherThreadsUnmapIsNotStale) {
    Rig rig;
    for (uint64_t round = 1; round <= 300; ++round) {
        std::byte* buffer = map_pages(64);
        std::memset(buffer, 0, 64 * kPage);
        rig.hits(buffer, kPage);
        std::jthread unmapper([=] { syscall(SYS_munmap, buffer, 64 * kPage); });
        const auto reuse = [=] {
            const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE;
            return syscall(SYS_mmap, buffer, kPage, PROT_READ | PROT_WRITE, flags, -1, 0) != -1;
        };
        int tries = 0;
        while (++tries < 10000 && !reuse()) std::this_thread::yield();
        if (tries == 10000) continue;
        std::memcpy(buffer, &round, sizeof round);
        const Lease lease = rig.cache.acquire(buffer, kPage, Access::remote_read);
        ASSERT_EQ(rig.registrar.live.at(lease.keys().local).first_word, round);
        munmap(buffer, kPage);
    }
}

// A death test forks, so each of these also shows that a child can start a cache of its own.
TEST(CacheInAChild, AHitMakesNoSystemCall) {
    const auto hit_with_calls_forbidden = [] {
        Rig rig;
        std::byte* buffer = map_pages(256);
        rig.hits(buffer, 256 * kPage);
        rig.hits(buffer, 256 * kPage);
        die_on_any_call_but_exit();
        for (int i = 0; i < 1000; ++i) rig.hits(buffer, 256 * kPage);
        syscall(SYS_exit_group, rig.registrar.attempts);
    };
    EXPECT_EXIT(hit_with_calls_forbidden(), testing::ExitedWithCode(1), "");
}

TEST(CacheInAChild, WithoutUserfaultfdNothingIsCached) {
    const auto send_twice = [] {
        deny_call(SYS_userfaultfd);
        Rig rig;
        std::byte* buffer = map_pages(1);
        rig.hits(buffer, kPage);
        rig.hits(buffer, kPage);
        _exit(rig.registrar.attempts);
    };
    EXPECT_EXIT(send_twice(), testing::ExitedWithCode(2), "");
}

TEST(CacheInAChild, UnmappingInheritedMemoryTouchesOnlyTheChild) {
    Rig rig;
    std::byte* buffer = map_pages(4);
    rig.hits(buffer, 4 * kPage);
    EXPECT_EXIT(_exit(munmap(buffer, 4 * kPage)), testing::ExitedWithCode(0), "");
    EXPECT_TRUE(rig.hits(buffer, 4 * kPage));
}

} // namespace
} // namespace ibx::test
