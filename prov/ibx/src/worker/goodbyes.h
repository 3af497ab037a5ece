#pragma once

#include "session/peer_table.h"

namespace ibx {

// Wakes a closing endpoint's dormant peers so that they get its goodbye, and frees each that has had it. Only
// a window of them is awake at once.
class DormantGoodbyes {
public:
    static constexpr size_t kFirstWindow = 256;

    // Call it often, once the endpoint says goodbye. False once an earlier call has woken the last.
    bool advance(PeerTable& table) noexcept;

private:
    size_t free_those_told(PeerTable& table) noexcept;

    size_t cursor_ = 0;
    bool done_ = false;
    size_t window_ = kFirstWindow;
    size_t freed_lately_ = 0;
    TimePoint next_review_ = kNever;
};

} // namespace ibx
