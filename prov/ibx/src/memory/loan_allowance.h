#pragma once

#include <list>

#include "memory/pages.h"

// What all of a process's loans together may cost by default. The program has not asked for them, so they
// must not take the memory or the memlock limit that it needs.
namespace ibx {

struct LoanCost {
    size_t pinned = 0;
    size_t made_resident = 0;
};

// A quarter of the memlock limit, and half of one CPU's share of the memory: a job may have a process on
// each.
LoanCost loan_allowance();

// One loan's part of the allowance. The pages that it made resident outlast it, and count until the program
// frees them.
class LoanShare {
public:
    struct Residue {
        PageRange pages;
        size_t bytes; // of those
    };

    LoanShare() = default;
    LoanShare(const LoanShare&) = delete;
    ~LoanShare();

    // Call it once. False if pinning the pages would take the process past `allowance`, or some are not
    // mapped. Throws bad_alloc.
    bool take(PageRange pages, LoanCost allowance);

    // From here on its pages may be resident. Until then, ending it refunds them.
    void begin_pinning() { may_be_resident_ = true; }

private:
    bool may_be_resident_ = false;
    size_t pinned_ = 0;
    std::list<Residue> residue_; // at most one, which the destructor hands on with no allocation
};

} // namespace ibx
