#pragma once

#include <memory>

#include "worker/endpoint.h"

// Delivering what an endpoint has accepted before it goes, for at most FI_IBX_CLOSE_TIMEOUT.
namespace ibx {

// The course of one endpoint's close. It never waits, so the application or the service thread can run it.
class Drain {
public:
    explicit Drain(Endpoint& endpoint);

    // Call it often, with the lock. True once the peers have been told goodbye, or the time is up.
    bool advance() noexcept;
    bool peers_are_silent() const { return silence_.left() <= Duration::zero(); }
    void give_up() { limit_ = Countdown(Duration::zero()); }

private:
    void note_traffic();
    bool any_peer(auto busy) const;

    Endpoint& endpoint_;
    const Duration patience_;
    Countdown limit_;
    Countdown silence_{patience_};
    uint64_t frames_seen_ = 0;
    bool said_goodbye_ = false;
};

// An FI_EP_MSG endpoint that drains behind its application's back.
struct Lingering {
    std::shared_ptr<Endpoint> endpoint;
    Drain drain;
};

// These take the lock themselves, and cannot fail.

// On return the endpoint uses none of the application's memory, or will not once it is destroyed.
// FI_EP_RDM has drained then. FI_EP_MSG may linger instead, so that one slow client cannot hold up a server.
void drain(const std::shared_ptr<Endpoint>& endpoint) noexcept;
void wait_for_lingering(Engine& engine) noexcept;
// Delivers the injects of endpoints that the process has left open.
void drain_at_exit() noexcept;

// For the service thread, which has the lock.
void advance_lingering(Engine& engine) noexcept;

} // namespace ibx
