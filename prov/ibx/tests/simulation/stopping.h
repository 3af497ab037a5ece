// Takes a process off the processor, while its adapter and its kernel go on.
#pragma once

#include <cstddef>
#include <memory>

#pragma GCC visibility push(default)
namespace ibx::simulation {

// Until the result is released, the service thread does nothing for that domain, and the test must not call
// into it. Domains are numbered in the order of their opening.
std::shared_ptr<void> stop_domain(size_t number);

} // namespace ibx::simulation
#pragma GCC visibility pop
