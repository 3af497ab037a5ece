#pragma once

#include <sys/types.h>

#include <string>
#include <vector>

namespace ibx::info {

// The lines of the state dump of a running process of this user. Throws Failure.
std::vector<std::string> read_live_state(pid_t pid);

} // namespace ibx::info
