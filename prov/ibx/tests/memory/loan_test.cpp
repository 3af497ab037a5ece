// Loans, and the guard that they share with the cache's monitor.
#include "memory/loan.h"

#include <gtest/gtest.h>
#include <sys/mman.h>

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
        --live;
    }

    std::mutex lock;
    std::atomic<int> live = 0;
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
