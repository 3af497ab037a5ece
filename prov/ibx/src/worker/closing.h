#pragma once

#include "worker/worker.h"

// The calls that wait for something to end: closing an endpoint, a region or a domain, and the process's
// exit. They take the locks themselves, and cannot fail.
namespace ibx {

// On return the endpoint uses none of the application's memory, or will not once it is destroyed.
// FI_EP_RDM has drained then. FI_EP_MSG may linger instead, so that one slow client cannot hold up a server.
void drain(const std::shared_ptr<Endpoint>& endpoint) noexcept;
// On return every request that peers have sent has been dealt with, every matched message has arrived, and
// they send no more. One that does not get so far in time loses its connection.
void close_intake(Endpoint& endpoint) noexcept;
// On return no operation of that half uses the application's memory. One that does not end in time takes its
// peer's connection with it.
void finish_half(Endpoint& endpoint, Half half) noexcept;
void wait_for_lingering(Worker& worker) noexcept;

// On return no peer can reach the region's memory.
void close_region(Domain& domain, Region& region) noexcept;

// Tells the peers that have learned a key that it stands for something else now. All workers are stopped.
void recall_key(Domain& domain, uint64_t key) noexcept;

// Delivers the injects of endpoints that the process has left open.
void drain_at_exit() noexcept;

// For the service thread, which has the lock and calls this often while anything lingers.
constexpr Duration kLingeringInterval = std::chrono::milliseconds(10);
void advance_lingering(Worker& worker) noexcept;

} // namespace ibx
