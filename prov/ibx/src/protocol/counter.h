#pragma once

#include <optional>

#include "protocol/wakeup.h"

namespace ibx {

struct Counter {
    uint64_t successes = 0;
    uint64_t errors = 0;
    std::optional<Wakeup> wakeup;

    void count(bool success) {
        ++(success ? successes : errors);
        changed();
    }
    void changed() {
        if (wakeup) wakeup->ring();
    }
};

} // namespace ibx
