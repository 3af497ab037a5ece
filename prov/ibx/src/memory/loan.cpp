#include "memory/loan.h"

#include "support/failure.h"
#include "support/threads/cancellation.h"
#include "support/threads/fork.h"
#include "support/threads/thread.h"

namespace ibx {
namespace {

// Far above any process's addresses, which all other registrations use. An IOVA lies as far into a huge page
// as its memory does, so that the adapter can map it in large pages.
uint64_t unused_iova(const void* start, size_t size) {
    constexpr uint64_t kLowest = uint64_t{1} << 62;
    constexpr size_t kHugePage = 2 << 20;
    static std::atomic<uint64_t> used;
    const uint64_t offset = reinterpret_cast<uintptr_t>(start) % kHugePage;
    return kLowest + used.fetch_add(align_up(offset + size, kHugePage)) % kLowest + offset;
}

} // namespace

// The process's loans whose pages may be replaced, and the thread that revokes them when that happens.
struct Loan::Guarded {
    bool add(Loan& loan);
    void remove(Loan& loan) noexcept;
    [[noreturn]] void revoke_on_losses() noexcept;

    std::mutex mutex;
    UnmapMonitor* monitor = nullptr; // from the first loan on
    List<Loan> loans;
    size_t count = 0;
    uint64_t revocations = 0;
};

bool Loan::Guarded::add(Loan& loan) {
    if (!monitor) {
        if (!UnmapMonitor::instance()) return false;
        start_thread("ibx revoke", [this] { revoke_on_losses(); });
        monitor = UnmapMonitor::instance();
    }
    if (count == kMostGuarded) return false;
    const bool is_guarded = monitor->guard(loan.pages()) && !monitor->may_yet_be_discarded(loan.pages());
    loans.push_back(loan);
    ++count;
    if (!is_guarded) remove(loan);
    return is_guarded;
}

// Pages that it shares with other loans stay guarded.
void Loan::Guarded::remove(Loan& loan) noexcept try {
    loan.unlink();
    --count;
    PageRange rest = loan.pages();
    std::vector<PageRange> shared;
    for (const Loan& other : loans) {
        if (other.pages().overlaps(rest)) shared.push_back(other.pages());
    }
    std::ranges::sort(shared, {}, &PageRange::start);
    for (const PageRange kept : shared) {
        if (rest.start < kept.start) monitor->unguard({rest.start, kept.start});
        rest.start = std::max(rest.start, kept.end);
    }
    if (rest.start < rest.end) monitor->unguard(rest);
} catch (const std::bad_alloc&) { // the pages stay guarded, which only makes their unmap slow
}

// The kernel says which pages go only as it lets the thread go on, so all loans are revoked first. Those that
// have kept their pages are made anew when a peer asks.
void Loan::Guarded::revoke_on_losses() noexcept {
    for (UnmapMonitor& source = *UnmapMonitor::instance();;) {
        const uint64_t turn = source.await_guarded_loss();
        const std::lock_guard lock(mutex);
        ++revocations;
        for (Loan& loan : loans) loan.registration_ = {};
        const PageRange lost = source.let_go(turn);
        for (Loan& loan : loans) loan.lost_pages_ |= loan.pages().overlaps(lost);
    }
}

Loan::Loan(void* start, size_t size, Access access, bool pages_stay)
    : guarded_(per_process<Guarded>()),
      start_(start),
      size_(size),
      access_(access),
      pages_stay_(pages_stay) {}

Loan::~Loan() {
    const Uncancellable uncancellable;
    std::unique_lock lock(guarded_.mutex);
    Registration ending = std::move(registration_);
    lock.unlock(); // unpinning can take seconds too
    ending = {};
    lock.lock();
    if (linked()) guarded_.remove(*this);
}

std::optional<Loan::Terms> Loan::terms(RegistrationCache& cache) noexcept try {
    const Uncancellable uncancellable;
    std::unique_lock lock(guarded_.mutex);
    if (registration_) return Terms{iova_, registration_.keys()};
    if (lost_pages_ || (!pages_stay_ && !linked() && !guarded_.add(*this))) return std::nullopt;

    const uint64_t revocations = guarded_.revocations;
    lock.unlock(); // pinning can take seconds
    const uint64_t iova = unused_iova(start_, size_);
    share_.begin_pinning();
    Registration registration = cache.register_at(start_, size_, access_, iova);
    lock.lock();
    if (!registration || revocations != guarded_.revocations) {
        lock.unlock();
        return std::nullopt;
    }
    registration_ = std::move(registration);
    iova_ = iova;
    return Terms{iova_, registration_.keys()};
} catch (const std::exception&) {
    return std::nullopt;
}

} // namespace ibx
