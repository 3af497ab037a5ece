#pragma once

#include <algorithm>
#include <utility>

#include "support/runtime.h"

// Timeouts that do not count the time for which this process was stopped.
namespace ibx {

// A time limit that stands still while the process is stopped, as under a debugger or a scheduler's
// suspend. Its holder looks at it often, and a long gap between two looks counts as a short one.
class Countdown {
public:
    Countdown() = default;
    explicit Countdown(Duration limit) : left_(limit), last_look_(now()) {}

    bool expired() {
        const TimePoint time = now();
        left_ -= std::min(time - std::exchange(last_look_, time), kLongestStep);
        return left_ <= Duration::zero();
    }

    void pause() { last_look_ = now(); } // a look after which the time since the last one does not count

    Duration left() const { return left_; } // at the last look

    // The holder should sleep no longer than until then.
    TimePoint next_look() const { return last_look_ + std::min(left_, kLongestStep); }

private:
    static constexpr Duration kLongestStep = std::chrono::milliseconds(100);

    Duration left_{};
    TimePoint last_look_{};
};

} // namespace ibx
