// Takes the place of support/runtime.cpp: the clock is virtual, random bits come from a seed, and the service
// thread's work is done by hand. Nothing happens unless a test, or a provider call that sleeps, makes it.
#pragma once

#include <chrono>
#include <cstdint>

#pragma GCC visibility push(default)
namespace ibx::simulation {

using Span = std::chrono::nanoseconds;

// Sets the clock back. No endpoint or domain may be open.
void restart_time(uint64_t seed);
Span elapsed();

// Gives the service thread one turn. False if it had nothing to do.
bool serve();
// Lets the adapters and the service thread do all that they can at this instant. False if that was nothing.
bool run_pending();
// Moves the clock to the next timer of the service thread or of an adapter, but by no more than `most`.
void skip_ahead(Span most);
// Lets time pass, with the application making no call.
void pass(Span span);
// The same until `fd` is readable, which it says, or the span is over.
bool sleep_on(int fd, Span most);

} // namespace ibx::simulation
#pragma GCC visibility pop
