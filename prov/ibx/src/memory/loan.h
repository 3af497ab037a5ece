#pragma once

#include "memory/loan_allowance.h"
#include "memory/registration_cache.h"

// The registration by which peers' adapters reach a region whose key has no adapter key inside.
//
// Adapters reuse their keys, and a peer may use one long after it was revoked. So each of these registrations
// has addresses that no other has had, and a stale key reaches nothing.
namespace ibx {

class Loan : public Hook<> {
public:
    // Each splits a mapping in three, and a process has only so many.
    static constexpr size_t kMostGuarded = 4096;

    struct Terms {
        uint64_t iova; // of the region's first byte
        AdapterKeys keys;
    };

    // Unless `pages_stay`, the application may replace the pages. The loan is then revoked before its call
    // returns, and for good.
    Loan(void* start, size_t size, Access access, bool pages_stay); // throws bad_alloc
    ~Loan();                                                        // revokes it

    // Charges it to the process's allowance, before terms(). False if it does not fit. Throws bad_alloc.
    bool charge() { return share_.take(pages(), loan_allowance()); }

    // Registers the memory unless it is. Nothing if it cannot be pinned, or its pages cannot be guarded. One
    // thread at a time may call this.
    std::optional<Terms> terms(RegistrationCache& cache) noexcept;

private:
    struct Guarded;

    PageRange pages() const { return PageRange::around(start_, size_); }

    Guarded& guarded_;
    void* const start_;
    const size_t size_;
    const Access access_;
    const bool pages_stay_;
    LoanShare share_;

    // Guarded::mutex guards these.
    Registration registration_;
    uint64_t iova_ = 0;
    bool lost_pages_ = false;
};

} // namespace ibx
