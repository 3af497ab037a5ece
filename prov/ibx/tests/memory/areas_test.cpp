// Finding out what kind of memory a buffer lies in, also where the kernel cannot be asked about one address.
#include <gtest/gtest.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/shm.h>
#include <sys/syscall.h>

#include <linux/userfaultfd.h>

#include <algorithm>
#include <future>
#include <random>
#include <thread>

#include "fixtures.h"
#include "harness/system_calls.h"
#include "memory/unmap_monitor.h"

namespace ibx::test {
namespace {

using Watch = UnmapMonitor::Watch;

std::byte* map_shared(size_t count, void* at = nullptr) {
    const int flags = MAP_SHARED | MAP_ANONYMOUS | (at ? MAP_FIXED : 0);
    return static_cast<std::byte*>(mmap(at, count * kPage, PROT_READ | PROT_WRITE, flags, -1, 0));
}

// An area of its own, which no neighbour joins.
std::byte* map_apart(size_t count) {
    std::byte* pages = map_pages(count + 2) + kPage;
    for (std::byte* guard : {pages - kPage, pages + count * kPage}) mprotect(guard, kPage, PROT_NONE);
    return pages;
}

// In a thread, since the ioctl stays denied for as long as that lives.
void on_old_kernel(auto body) {
    std::async(std::launch::async, [&] {
        deny_mapping_query();
        Rig rig;
        body(rig);
    }).get();
}

bool is_cached(Rig& rig, std::byte* page) {
    rig.hits(page, kPage);
    return rig.hits(page, kPage);
}

TEST(Mappings, TheTextAndTheQueryAgree) {
    std::byte* pages = map_apart(6);
    map_shared(1, pages + 3 * kPage);
    const OwnMappings mappings;
    munmap(pages + 4 * kPage, kPage);
    const MappedArea own{PageRange::around(pages, 3 * kPage), true},
        shared{PageRange::around(pages + 3 * kPage, kPage), false};
    const std::pair<PageRange, MappedAreas> cases[] = {{PageRange::around(pages + kPage, 1), {own}},
                                                       {shared.pages, {shared}},
                                                       {PageRange::around(pages, 4 * kPage), {own, shared}},
                                                       {PageRange::around(pages, 6 * kPage), {}},
                                                       {{kPage, 2 * kPage}, {}}};
    for (const auto& [range, areas] : cases) {
        EXPECT_TRUE(OwnMappings::scan(range) == areas);
        EXPECT_TRUE(mappings.query(range).value_or(areas) == areas);
    }
    EXPECT_TRUE(mappings.has_file_at(shared.pages));
    EXPECT_FALSE(mappings.has_file_at(own.pages));
}

TEST(OldKernel, NoAreaIsScannedForAfterItsFirstMiss) {
    on_old_kernel([](Rig& rig) {
        constexpr size_t kAreas = 500, kPages = 8;
        std::byte* const all = map_apart(kAreas * kPages);
        const auto page = [&](size_t area, size_t index) { return all + (area * kPages + index) * kPage; };
        for (size_t area = 1; area < kAreas; area += 2) map_shared(kPages, page(area, 0));
        for (size_t area = 0; area < kAreas; ++area) rig.hits(page(area, 0), kPage);
        const uint64_t scans = rig.count("mapping_scans");
        EXPECT_GE(scans, kAreas);
        EXPECT_LE(scans, 2 * kAreas);

        for (size_t area = 0; area < kAreas; ++area) {
            madvise(page(area, 0), kPage, MADV_DONTNEED);
            for (size_t index = 0; index < kPages; ++index)
                ASSERT_EQ(is_cached(rig, page(area, index)), area % 2 == 0);
        }
        for (size_t turn = 0; turn < 2 * UnmapMonitor::kRefusalsBetweenScans; ++turn)
            ASSERT_FALSE(rig.hits(page(0, 7), 2 * kPage)) << "it reaches into shared memory";
        EXPECT_EQ(rig.count("mapping_scans"), scans);
        munmap(all, kAreas * kPages * kPage);
    });
}

TEST(OldKernel, WhatReplacesAWatchedPageIsLookedAtAnew) {
    const std::pair<const char*, void (*)(std::byte*)> ways[] = {
        {"munmap", [](std::byte* page) { munmap(page, kPage), map_shared(1, page); }},
        {"MAP_FIXED", [](std::byte* page) { map_shared(1, page); }},
        {"mremap onto",
         [](std::byte* page) { mremap(map_shared(1), kPage, kPage, MREMAP_MAYMOVE | MREMAP_FIXED, page); }},
        {"mremap away",
         [](std::byte* page) {
             mremap(page, kPage, kPage, MREMAP_MAYMOVE | MREMAP_FIXED, map_pages(1));
             map_shared(1, page);
         }},
        {"shmat, which has no event",
         [](std::byte* page) {
             const int segment = shmget(IPC_PRIVATE, kPage, 0600);
             shmat(segment, page, SHM_REMAP);
             shmctl(segment, IPC_RMID, nullptr);
         }},
        {"an event that the journal has lost",
         [](std::byte* page) {
             map_shared(1, page);
             for (size_t i = 0; i < UnmapMonitor::kJournalLength; ++i)
                 madvise(page + kPage, kPage, MADV_DONTNEED);
         }},
    };
    on_old_kernel([&](Rig& rig) {
        for (const auto& [name, replace] : ways) {
            std::byte* pages = map_apart(4);
            rig.hits(pages, kPage);
            replace(pages + 2 * kPage);
            EXPECT_FALSE(is_cached(rig, pages + 2 * kPage)) << name;
            EXPECT_TRUE(is_cached(rig, pages + kPage) && is_cached(rig, pages + 3 * kPage)) << name;
        }
    });
}

TEST(OldKernel, WhatAnUnmapLeavesOfAnAreaNeedsNoScan) {
    on_old_kernel([](Rig& rig) {
        std::byte* pages = map_apart(4);
        rig.hits(pages, kPage);
        const uint64_t scans = rig.count("mapping_scans");
        munmap(pages + 2 * kPage, kPage);
        EXPECT_TRUE(is_cached(rig, pages + kPage) && is_cached(rig, pages + 3 * kPage));
        EXPECT_EQ(rig.count("mapping_scans"), scans);
    });
}

TEST(OldKernel, ARefusalEndsWithItsMapping) {
    on_old_kernel([](Rig& rig) {
        std::byte* pages = map_shared(2);
        EXPECT_FALSE(is_cached(rig, pages));
        map_pages(2, pages);
        EXPECT_TRUE(is_cached(rig, pages));
    });
}

TEST(OldKernel, AnAreaIsTakenUpSomeTimeAfterAnotherUserfaultfdLetsGo) {
    on_old_kernel([](Rig& rig) {
        std::byte* page = map_apart(1);
        const UniqueFd rival = open_userfaultfd();
        uffdio_register claim{.range = {uintptr_t(page), kPage}, .mode = UFFDIO_REGISTER_MODE_WP};
        ASSERT_EQ(ioctl(rival.get(), UFFDIO_REGISTER, &claim), 0);
        for (int i = 0; i < 100; ++i) ASSERT_FALSE(rig.hits(page, kPage));
        EXPECT_EQ(rig.count("mapping_scans"), 1U);
        ASSERT_EQ(ioctl(rival.get(), UFFDIO_UNREGISTER, &claim.range), 0);
        for (unsigned i = 0; i < UnmapMonitor::kRefusalsBetweenScans; ++i) rig.hits(page, kPage);
        EXPECT_TRUE(rig.hits(page, kPage));
    });
}

TEST(OldKernel, OnlyPrivatePagesAreCachedAndNoneIsStaleUnderRandomMapping) {
    on_old_kernel([](Rig& rig) {
        constexpr size_t kPages = 24;
        std::byte* const pages = map_apart(kPages);
        std::array<bool, kPages> shared{};
        std::mt19937_64 random(1);
        for (uint64_t round = 1; round <= 1500; ++round) {
            const size_t first = random() % kPages,
                         count = 1 + random() % std::min<size_t>(kPages - first, 6);
            std::byte* const start = pages + first * kPage;
            const std::span kinds(shared.data() + first, count);
            if (const uint64_t choice = random() % 16; choice < 3) {
                choice == 0 ? map_shared(count, start) : map_pages(count, start);
                std::ranges::fill(kinds, choice == 0);
                continue;
            }
            const bool hit = rig.hits(start, count * kPage);
            ASSERT_EQ(rig.hits(start, count * kPage), std::ranges::count(kinds, true) == 0) << round;
            if (hit || random() % 4) continue;
            madvise(start, kPage, MADV_DONTNEED);
            ASSERT_FALSE(rig.hits(start, count * kPage)) << round;
        }
    });
}

// The kernel hands out an address again before it reports that the address was unmapped.
TEST(CacheThreads, SharedMemoryMappedDuringAnotherThreadsUnmapIsNotTakenForWatched) {
    on_old_kernel([](Rig&) {
        UnmapMonitor& monitor = *UnmapMonitor::instance();
        uint64_t scans = 0;
        for (int round = 0; round < 100; ++round) {
            std::byte* page = map_apart(1);
            ASSERT_EQ(monitor.watch(PageRange::around(page, 1), scans), Watch::watched);
            const std::jthread unmapper([=] { syscall(SYS_munmap, page, kPage); });
            const int flags = MAP_SHARED | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE;
            int tries = 0;
            while (++tries < 10000 && syscall(SYS_mmap, page, kPage, PROT_READ, flags, -1, 0) == -1)
                std::this_thread::yield();
            if (tries == 10000) continue;
            ASSERT_NE(monitor.watch(PageRange::around(page, 1), scans), Watch::watched);
        }
    });
}

TEST(OldKernelInAChild, TheHeapIsWatchedAsItGrowsAndShrinks) {
    const auto move_the_break = [] {
        deny_mapping_query();
        Rig rig;
        rig.hits(map_pages(1), kPage);
        sbrk(intptr_t(kPage - uintptr_t(sbrk(0)) % kPage));
        bool right = true;
        for (int step = 0; step < 3; ++step) {
            auto* page = static_cast<std::byte*>(sbrk(kPage));
            right &= is_cached(rig, page);
            if (sbrk(0) != page + kPage) continue; // malloc has moved it too
            sbrk(-intptr_t(kPage));
            sbrk(kPage);
            right &= !rig.hits(page, kPage) && rig.hits(page, kPage);
        }
        _exit(right ? 0 : 1);
    };
    EXPECT_EXIT(move_the_break(), testing::ExitedWithCode(0), "");
}

TEST(OldKernelInAChild, WhatTheParentKnewIsNotTrusted) {
    std::byte* pages = map_apart(2);
    on_old_kernel([=](Rig& rig) { rig.hits(pages, kPage); });
    const auto replace_unwatched = [=] {
        deny_mapping_query();
        map_shared(1, pages);
        Rig rig;
        const bool right = !is_cached(rig, pages) && is_cached(rig, pages + kPage);
        map_pages(1, pages + kPage);
        _exit(right && !rig.hits(pages + kPage, kPage) ? 0 : 1);
    };
    EXPECT_EXIT(replace_unwatched(), testing::ExitedWithCode(0), "");
}

// With SHM_NORESERVE no huge page need exist, as long as none is touched.
TEST(OldKernel, ASegmentOfHugePagesOverAWatchedAreaIsRefused) {
    constexpr size_t kHuge = 2 << 20;
    const int segment = shmget(IPC_PRIVATE, kHuge, SHM_HUGETLB | SHM_NORESERVE | 0600);
    if (segment < 0) GTEST_SKIP() << "it takes hugetlbfs with 2 MiB pages, and the right to use them";
    on_old_kernel([=](Rig&) {
        UnmapMonitor& monitor = *UnmapMonitor::instance();
        const uintptr_t start = align_up(uintptr_t(map_apart(2 * kHuge / kPage)), kHuge);
        const PageRange page{start, start + kPage};
        uint64_t scans = 0;
        EXPECT_EQ(monitor.watch(page, scans), Watch::watched);
        EXPECT_EQ(shmat(segment, page.data(), SHM_REMAP), page.data());
        EXPECT_EQ(monitor.watch(page, scans), Watch::refused);
    });
    shmctl(segment, IPC_RMID, nullptr);
}

} // namespace
} // namespace ibx::test
