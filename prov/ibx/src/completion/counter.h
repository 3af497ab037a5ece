#pragma once

#include <optional>

#include "completion/wakeup.h"
#include "support/runtime.h"

namespace ibx {

// A completion counter's values. Each change wakes its waiters. Its worker's lock guards it.
struct Counter {
    uint64_t successes = 0;
    uint64_t errors = 0;
    std::optional<Wakeup> wakeup;
    TimePoint last_error_at{};

    void count(bool success) {
        if (success) {
            ++successes;
        } else {
            ++errors;
            last_error_at = now();
        }
        changed();
    }
    void changed() {
        if (wakeup) wakeup->signal();
    }
};

} // namespace ibx
