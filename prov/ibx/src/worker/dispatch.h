#pragma once

#include "link/link.h"

// From the links' events to the code that handles each. A peer that breaks the protocol loses its connection.
namespace ibx {

// Handles a batch. If memory runs out, the rest is held back with its link.
void dispatch(std::span<const LinkEvent> events) noexcept;
// The same for a batch of one, which is the case that latency depends on.
void dispatch_one(const LinkEvent& event) noexcept;
// For a batch that was held back: gives the events from the first that there was no memory for.
std::span<const LinkEvent> dispatch_while_possible(std::span<const LinkEvent> events) noexcept;

} // namespace ibx
