#pragma once

#include "link/device.h"
#include "link/verbs/cm/id.h"

// Opens event channels: those of librdmacm, or those of link/verbs/udcm/ for a port that does without it.
// Both calls throw Failure.
namespace ibx::verbs {

SharedChannel open_rdma_cm_channel();
SharedChannel open_channel(const Port& port, const Settings& settings);

inline void send_reject(Id& id, Bytes greeting, unsigned window = 0) noexcept {
    id.reject(Handshake(window, greeting));
}

} // namespace ibx::verbs
