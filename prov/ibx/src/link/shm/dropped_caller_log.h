#pragma once

#include <utility>

#include "support/failure.h"
#include "support/net/address.h"
#include "support/rationed_log.h"

// Logs why a listener or a link dropped callers. A dropped caller tries again, so one line stands for a run
// of failures with one cause.
namespace ibx::shm {

class DroppedCallerLog {
public:
    void note(const Address& dialled, const std::exception& caught) noexcept {
        const int code = code_of(caught);
        const bool caller_left = code == FI_ECONNREFUSED || code == FI_ECONNRESET;
        if (caller_left || std::exchange(last_code_, code) == code) return;
        log_.error("dropped a connection to ", dialled, ": ", caught.what());
    }

private:
    RationedLog log_;
    int last_code_ = 0;
};

} // namespace ibx::shm
