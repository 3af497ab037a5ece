#pragma once

#include "link/link.h"

namespace ibx::verbs {

// For a relay that cannot pass a verbs connection's frames on. While they are withheld, credits go back
// only on frames that the relay commits. Receive buffers are reposted all the same.
void withhold_credits(Connection& connection, bool withhold) noexcept;

} // namespace ibx::verbs
