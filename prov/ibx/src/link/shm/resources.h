#pragma once

#include <list>

#include "link/gpu_copies.h"
#include "link/shm/dropped_caller_log.h"
#include "link/shm/invitations.h"
#include "link/shm/ring.h"
#include "link/shm/sealed_memory.h"
#include "memory/placement.h"

// What the connections of one shm link share. The link and its connections both work on this, so a connection
// never calls the link.
namespace ibx::shm {

constexpr unsigned kPollsPerRound = 256; // the link parks and unparks connections once in each round
constexpr size_t kFramesPerPoll = 32;
constexpr size_t kEventsPerPoll =
    kFramesPerPoll + CmaCopier::kMostPerPiece + GpuCopies::kMostPerPoll + 3; // of one connection

// The events of one poll. Each has a spare buffer, in case its frame lay in two slots and must be joined.
struct Batch {
    static constexpr size_t kMostEvents = 2 * kEventsPerPoll;

    JoinedFrame& spare_for(const LinkEvent* event) { return spares[event - events.data()]; }

    std::array<LinkEvent, kMostEvents> events;
    std::array<JoinedFrame, kMostEvents> spares;
};

// Tags for the lists that a connection can be in at the same time. The third is Queued.
struct Polled;
struct Parked;

struct Resources {
    // Wakes a thread that sleeps on the link, for work that no peer will ring the doorbell for.
    void wake() noexcept {
        if (!std::exchange(armed, false)) return;
        wake_event.signal();
        doorbell.end_sleep();
    }

    const LinkKind kind;
    const uint16_t window;
    const Duration connect_timeout;

    List<ShmConnection, Polled> polled;
    unsigned polls_left_in_round = kPollsPerRound;
    UniqueFd doorbell_memory = create_sealed("ibx-doorbell", Doorbell::kBytes);
    Doorbell doorbell{map_sealed(doorbell_memory, Doorbell::kBytes)};
    Batch batch;
    CanaryPage canary_page;

    std::vector<ShmConnection*> table; // by number, with gaps; this and `closed` own the connections
    std::vector<size_t> free_numbers;

    // A connection is in at most one of these queues, or in one of the invitations'.
    List<ShmConnection, Queued> retrying;     // the kernel would not pass their descriptors
    List<ShmConnection, Queued> segment_sent; // acceptors that await the connector's doorbell
    List<ShmConnection, Queued> open;         // in the order in which their peers' processes will be checked
    List<ShmConnection, Queued> closed;       // the next poll frees them
    Invitations invitations{table};
    std::list<Socket> unread_segments; // ibx_proxyd's ended connections that still have descriptors in flight
    DroppedCallerLog dropped_callers;

    FdSet wake_set;
    FdSet service_set;
    EventFd wake_event;
    bool armed = false;

    size_t bulk_budget = 8 * kBulkBytes;
    // The node of the thread that opens the link. The service thread, which accepts, may run elsewhere.
    const Placement placement = Placement::on_callers_node();
};

} // namespace ibx::shm
