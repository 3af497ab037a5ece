#pragma once

#include <functional>

// Starts and counts ibx's own threads.
namespace ibx {

// Starts a detached thread that takes none of the application's signals. Throws Failure.
void start_thread(const char* name, std::function<void()> body);

// How many threads start_thread() has running in this process. It never counts too many.
unsigned own_threads() noexcept;

} // namespace ibx
