#pragma once

#include "link/link.h"

// What ibx_proxyd needs of a verbs connection beyond link.h, with no verbs header.
namespace ibx::rails {

// Applies backpressure to the peer of a relay that cannot pass frames on. While credits are withheld no NOOP
// is sent, so they go back only on frames that the relay commits. Receive buffers are still reposted.
void withhold_credits(Connection& connection, bool withhold) noexcept;

} // namespace ibx::rails
