#pragma once

#include "link/verbs/cm.h"
#include "link/verbs/qp_table.h"
#include "link/verbs/receive_queue.h"
#include "link/verbs/send_queue.h"
#include "link/verbs/work_lists.h"

// What the connections of one verbs link share: the CQ, the SRQ, buffers, the rdma_cm channel and the work
// lists. The link and its connections both work on this, so a connection never calls the link.
namespace ibx::verbs {

// How FI_IBX_PEER_TIMEOUT is spent: a tenth until a silent connection has a request under way, and the rest
// on waiting for its answer.
struct Timeouts {
    static constexpr uint8_t kRetries = 6; // Soft-RoCE takes 7 to mean for ever

    Timeouts(const Adapter& adapter, Duration peer_timeout);

    Duration sweep; // between two looks at each connection
    // After this many sweeps with no progress, iWARP gives up, and other adapters get their last probe.
    unsigned silent_sweeps;
    // After this many, the link gives up in place of an adapter that ignores `ack_timeout`. 0 for others.
    unsigned final_sweeps = 0;
    unsigned drain_sweeps =
        0; // for which a closed QP waits for its last WQE, since not every driver reports it
    uint8_t ack_timeout = 0; // the adapter waits 4.096 µs times two to this power for each of its tries
    Duration least_silence;  // the path has been dead for this long when a connection times out
};

// Members are destroyed in reverse order, so each stands after those that it needs.
struct Resources {
    Resources(std::shared_ptr<Adapter> shared_adapter, const Settings& link_settings);

    void give_back_shared(ReceiveBuffer& buffer) {
        if (srq->give_back(buffer)) work.before_poll = true;
    }

    // A closed connection has given back buffers or budget, which others may be waiting for.
    void note_freed_room() noexcept;
    // Moves all that the adapter has reported into the completion queue's backlog.
    void fetch_completions() noexcept;
    // An orphan is a completion whose queue pair is gone. It may hold a shared buffer.
    void drop_orphan(const ibv_wc& completion) noexcept;
    // Call it before creating a QP, which may get the number of a destroyed one.
    void drop_orphans() noexcept;

    const Settings settings;
    const std::shared_ptr<Adapter> adapter;
    const Timeouts timeouts;
    const bool strict; // each credit is backed by a buffer of the connection's own
    const unsigned window;

    Cq cq;
    SendPath send_path;
    Registration scratch_registration;
    Scratch scratch;
    BufferPool receive_buffers;
    std::optional<Srq> srq;

    const SharedChannel channel = open_channel(adapter->port(), settings);
    WakeEvent wake_event; // wakes a sleeper for an event that no completion announces
    EventFd service_event;

    QpTable<VerbsConnection> qps;
    WorkLists work;
    EventBatch events;
    bool may_have_orphans = false;
    std::optional<bool> counts_packets; // as VerbsConnection's, once one has found out
    bool port_down = false;
    const char* fatal_error = nullptr; // why the link can carry nothing any more
    bool adapter_lost = false;         // and no other link on this context can

    struct {
        uint64_t completions, noops, probes, credit_waits, slot_waits, budget_waits, buffer_waits;
    } counts{};
};

} // namespace ibx::verbs
