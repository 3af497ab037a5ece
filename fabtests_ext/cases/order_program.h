// Random programs whose transfers overlap wherever the contract makes the result definite, and nowhere else.
// A program depends only on its seed and on what was granted, not on timing.
#pragma once

#include "cases/order_contract.h"

namespace ibx::test::order {

constexpr size_t kRegionSize = kMiB;
constexpr uint64_t kStreams = 3;

struct Step {
    enum Action { post, poll_initiator, poll_target, await_completion, await_target_entry, post_receives };

    Action action;
    // The index of a transfer, a number of polls, or a stream.
    size_t which;
};

struct Recipe {
    uint64_t seed;
    size_t transfers;
    // The endpoint has FI_SELECTIVE_COMPLETION, so a transfer may go unreported.
    bool selective;
    // Fenced sends ask for FI_MATCH_COMPLETE.
    bool fenced_matches;
};

struct Program {
    Bytes region_before;
    Bytes region_after;
    // The last one is a fenced read that is reported.
    Transfers transfers;
    std::vector<Step> steps;
};

Program make_program(const Recipe& recipe, const fi_info& granted);

} // namespace ibx::test::order
