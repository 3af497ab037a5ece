// Loans, and the guard that they share with the cache's monitor.
#include "memory/loan.h"

#include <gtest/gtest.h>
#include <sys/mman.h>

#include <csignal>
#include <thread>

#include "fixtures.h"

namespace ibx::test {
namespace {

// Counts its pins, which another thread revokes. That thread needs `lock` for it.
struct SharedRegistrar final : Registrar {
    Pin pin(void* start, size_t, Access, uint64_t) noexcept override {
        ++live;
        return {start};
    }
    void unpin(void*) noexcept override {
        const std::lock_guard held(lock);
        for (const TimePoint end = now() + time_to_unpin; now() < end;) std::this_thread::yield();
        --live;
    }

    std::mutex lock;
    std::atomic<int> live = 0;
    Duration time_to_unpin{};
};

struct CacheAndLoans : testing::Test {
    ~CacheAndLoans() override { munmap(pages, 4 * kPage); }

    SharedRegistrar registrar;
    RegistrationCache cache{registrar, {}, Settings::defaults()};
    std::byte* pages = map_pages(4);
};

TEST_F(CacheAndLoans, NoTwoLoansHaveAnAddressInCommon) {
    const auto iova = [&] {
        return Loan(pages + 5, kPage, Access::remote_read, true).terms(cache).value().iova;
    };
    const uint64_t first = iova(), second = iova();
    EXPECT_GE(second, first + kPage);
    EXPECT_EQ(second % kPage, 5U);
}

TEST_F(CacheAndLoans, OnlyAnUnmapOfItsOwnPagesRevokesALoanAndWaitsForThat) {
    Loan loan(pages + kPage, kPage, Access::remote_read, false);
    ASSERT_TRUE(loan.terms(cache));
    map_pages(1, pages);
    map_pages(2, pages + 2 * kPage);
    EXPECT_EQ(registrar.live, 1);
    map_pages(1, pages + kPage);
    EXPECT_EQ(registrar.live, 0);
    EXPECT_FALSE(loan.terms(cache));
}

TEST_F(CacheAndLoans, AnUnmapThatHoldsUpTheRevocationGoesOnInTheEnd) {
    Loan loan(pages, kPage, Access::remote_read, false);
    ASSERT_TRUE(loan.terms(cache));
    {
        const std::lock_guard held(registrar.lock);
        map_pages(1, pages);
    }
    EXPECT_FALSE(loan.terms(cache));
    EXPECT_EQ(registrar.live, 0);
}

TEST_F(CacheAndLoans, AnUnmapWaitsForARevocationThatIsOnlySlow) {
    registrar.time_to_unpin = std::chrono::milliseconds(1500);
    Loan loan(pages, kPage, Access::remote_read, false);
    ASSERT_TRUE(loan.terms(cache));
    map_pages(1, pages);
    EXPECT_EQ(registrar.live, 0);
}

// The thread that discards them could be asleep between the report and the deed.
TEST_F(CacheAndLoans, PagesWhoseDiscardWasReportedAreNotLentUntilTheyAreMappedAnew) {
    Rig rig;
    rig.hits(pages, 4 * kPage);
    ASSERT_EQ(madvise(pages + kPage, kPage, MADV_DONTNEED), 0);
    EXPECT_FALSE(Loan(pages, 2 * kPage, Access::remote_read, false).terms(cache));
    EXPECT_TRUE(Loan(pages, kPage, Access::remote_read, false).terms(cache));
    map_pages(4, pages);
    EXPECT_TRUE(Loan(pages, 2 * kPage, Access::remote_read, false).terms(cache));
}

// In a child, whose monitor has no thread that revokes. Other unmaps are reported all the while.
TEST(GuardDeathTest, ALossThatNobodyTookInTimeIsStillReported) {
    const auto lose_a_page = [] {
        std::signal(SIGALRM, SIG_DFL); // no handler runs in a thread that the guard holds
        alarm(20);
        UnmapMonitor& monitor = *UnmapMonitor::instance();
        std::byte* pages = map_pages(2);
        if (!monitor.guard(PageRange::around(pages, kPage))) _exit(1);
        std::thread([pages] {
            for (;; usleep(10'000)) madvise(pages + kPage, kPage, MADV_DONTNEED);
        }).detach();
        madvise(pages, kPage, MADV_DONTNEED);
        _exit(monitor.let_go(monitor.await_guarded_loss()) == UnmapMonitor::kEverything ? 0 : 2);
    };
    EXPECT_EXIT(lose_a_page(), testing::ExitedWithCode(0), "");
}

TEST_F(CacheAndLoans, SharedMemoryAndInitialisedDataAreLentOnlyIfTheirPagesStay) {
    static char initialised[8] = {1};
    ASSERT_EQ(mmap(pages, kPage, PROT_READ | PROT_WRITE, MAP_FIXED | MAP_SHARED | MAP_ANONYMOUS, -1, 0),
              pages);
    for (void* memory : {static_cast<void*>(pages), static_cast<void*>(initialised)}) {
        EXPECT_FALSE(Loan(memory, 8, Access::remote_read, false).terms(cache));
        EXPECT_TRUE(Loan(memory, 8, Access::remote_read, true).terms(cache));
    }
}

TEST_F(CacheAndLoans, ShareOneAllowanceOfAbsentPagesAndOneOfPinnedPages) {
    constexpr LoanCost kAllowance{.pinned = 3 * kPage, .made_resident = kPage};
    const auto range = [&](size_t first, size_t count) {
        return PageRange::around(pages + first * kPage, count * kPage);
    };
    ASSERT_EQ(madvise(pages, 4 * kPage, MADV_NOHUGEPAGE) | madvise(pages, 4 * kPage, MADV_DONTNEED), 0);
    pages[0] = pages[kPage] = std::byte{1};
    EXPECT_FALSE(LoanShare().take(range(2, 2), kAllowance));
    {
        LoanShare held;
        EXPECT_TRUE(held.take(range(1, 2), kAllowance));
        EXPECT_FALSE(LoanShare().take(range(3, 1), kAllowance)) << "a second absent page";
        EXPECT_FALSE(LoanShare().take(range(0, 2), kAllowance)) << "a fourth pinned page";
        EXPECT_TRUE(LoanShare().take(range(0, 1), kAllowance));
    }
    EXPECT_TRUE(LoanShare().take(range(0, 3), kAllowance));
}

TEST_F(CacheAndLoans, PagesThatWereOnlyReadCountAsAbsent) {
    ASSERT_EQ(madvise(pages, 4 * kPage, MADV_NOHUGEPAGE) | madvise(pages, 4 * kPage, MADV_DONTNEED), 0);
    EXPECT_TRUE(*static_cast<volatile std::byte*>(pages) == std::byte{0});
    EXPECT_FALSE(LoanShare().take(PageRange::around(pages, kPage), {.pinned = kPage, .made_resident = 0}));
}

TEST_F(CacheAndLoans, PagesThatALoanMadeResidentCountUntilTheyAreFreed) {
    constexpr LoanCost kAllowance{.pinned = 4 * kPage, .made_resident = kPage};
    ASSERT_EQ(madvise(pages, 4 * kPage, MADV_NOHUGEPAGE) | madvise(pages, 4 * kPage, MADV_DONTNEED), 0);
    {
        LoanShare ended;
        ASSERT_TRUE(ended.take(PageRange::around(pages, kPage), kAllowance));
        ended.begin_pinning();
        pages[0] = std::byte{1}; // as pinning would
    }
    EXPECT_FALSE(LoanShare().take(PageRange::around(pages + kPage, kPage), kAllowance));
    ASSERT_EQ(madvise(pages, kPage, MADV_DONTNEED), 0);
    EXPECT_TRUE(LoanShare().take(PageRange::around(pages + kPage, kPage), kAllowance));
}

TEST_F(CacheAndLoans, ALoanThatCannotBeGuardedLeavesNoCharge) {
    ASSERT_EQ(madvise(pages, 4 * kPage, MADV_NOHUGEPAGE) | madvise(pages, 4 * kPage, MADV_DONTNEED), 0);
    ASSERT_EQ(mmap(pages, kPage, PROT_READ | PROT_WRITE, MAP_FIXED | MAP_SHARED | MAP_ANONYMOUS, -1, 0),
              pages);
    {
        Loan refused(pages, kPage, Access::remote_read, false);
        ASSERT_TRUE(refused.charge());
        ASSERT_FALSE(refused.terms(cache));
    }
    pages[0] = std::byte{1}; // as a served write would
    EXPECT_TRUE(
        LoanShare().take(PageRange::around(pages + kPage, kPage), {.pinned = kPage, .made_resident = kPage}));
}

TEST_F(CacheAndLoans, GuardedPagesAreCachedAndTheirLossIsNoticed) {
    Rig rig;
    Loan loan(pages + kPage, kPage, Access::remote_read, false);
    ASSERT_TRUE(loan.terms(cache));
    EXPECT_FALSE(rig.hits(pages, 4 * kPage));
    EXPECT_TRUE(rig.hits(pages, 4 * kPage));
    map_pages(1, pages + kPage);
    EXPECT_FALSE(rig.hits(pages, 4 * kPage));
}

TEST_F(CacheAndLoans, PagesStayWatchedAfterTheirLoan) {
    Rig rig;
    ASSERT_TRUE(Loan(pages + kPage, kPage, Access::remote_read, false).terms(cache));
    EXPECT_FALSE(rig.hits(pages, 4 * kPage));
    EXPECT_TRUE(rig.hits(pages, 4 * kPage));
    map_pages(1, pages + kPage);
    EXPECT_FALSE(rig.hits(pages, 4 * kPage));
}

} // namespace
} // namespace ibx::test
