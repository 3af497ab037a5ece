#pragma once

#include <optional>

#include "completion/wakeup.h"
#include "support/runtime.h"

namespace ibx {

struct Counter {
    uint64_t successes = 0;
    uint64_t errors = 0;
    std::optional<Wakeup> wakeup;
    TimePoint last_error_at{};

    void count(bool success) {
        ++(success ? successes : errors);
        if (!success) last_error_at = now();
        changed();
    }
    void changed() {
        if (wakeup) wakeup->signal();
    }
};

} // namespace ibx
