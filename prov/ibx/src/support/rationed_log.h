#pragma once

#include "support/log.h"
#include "support/runtime.h"

// A rate limit on error lines.
namespace ibx {

// For errors that a caller can provoke at will, and so could fill the disk with.
class RationedLog {
public:
    void error(const auto&... parts) noexcept {
        if (const TimePoint time = now(); time >= renewal_) {
            renewal_ = time + std::chrono::minutes(1);
            lines_left_ = kLinesPerMinute;
        }
        if (lines_left_ == 0) return;
        log::error(parts..., --lines_left_ == 0 ? " (no more such lines for up to a minute)" : "");
    }

private:
    static constexpr unsigned kLinesPerMinute = 20;

    TimePoint renewal_{};
    unsigned lines_left_ = 0;
};

} // namespace ibx
