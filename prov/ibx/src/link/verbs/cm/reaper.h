#pragma once

#include <rdma/rdma_cma.h>

#include <memory>

#include "support/list.h"
#include "support/runtime.h"

// Destroys rdma_cm ids on threads of its own. The kernel makes rdma_destroy_id wait for each message that the
// id still has under way, which can take over a minute. One id that waits holds up no other.
namespace ibx::verbs {

// An id, and what has to be destroyed with it. Without rdma_cm there is only the QP.
struct IdResources : Hook<> {
    ~IdResources();

    std::shared_ptr<const void> channel;
    rdma_cm_id* id = nullptr;
    std::shared_ptr<ibv_qp> qp; // only one that has stopped, or has never had a work request
    uint16_t port = 0;          // as reap() found it, since a later event can change the id's own
};

// Takes ownership, and returns at once.
void reap(IdResources* resources) noexcept;

// Waits, for no longer than `patience`, until no id that was handed to reap() holds this port.
void await_reaping_of(uint16_t port, Duration patience) noexcept;

// True, but weakly defined: the simulated adapter has ids destroyed in place unless a test makes that block.
bool teardown_may_block() noexcept;

} // namespace ibx::verbs
