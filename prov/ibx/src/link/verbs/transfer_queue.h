#pragma once

#include "link/verbs/send_queue.h"

namespace ibx::verbs {

// Turns one connection's transfers into work requests, in order, and tells when they have finished.
class TransferQueue {
public:
    enum class Outcome { added, no_room, no_buffer };

    TransferQueue(SendPath& path, SendQueue& sends) : path_(path), sends_(sends) {}

    // The short way for an inline write of one fragment, when none is waiting. False if it does not apply.
    bool add_if_tiny(Transfer& transfer);

    void push(Transfer& transfer);
    bool has_waiting() const { return !waiting_.empty(); }
    bool has_in_flight() const { return !in_flight_.empty(); }
    bool has_started() const { return has_in_flight() || !refused_.empty(); }
    unsigned room_for_next() const;

    // Adds the oldest waiting transfer to the chain. Only a very long one may go in part.
    Outcome add_next();

    // The oldest transfer if it has finished, or else any that the peer has refused.
    Transfer* take_finished();

    void refuse_request(uint64_t sequence);
    void refuse_writes();

    // The queue pair is gone.
    void abandon();

private:
    using Transfers = List<Transfer, Transfer>;

    bool is_inline(const Transfer& transfer) const;
    bool stage(Transfer& transfer);
    bool add_requests(Transfer& transfer, const Fragment* local);
    inline void set_in_flight(Transfer& transfer, bool is_inline);
    inline void let_go(Transfer& transfer);

    SendPath& path_;
    SendQueue& sends_;
    Transfers waiting_;
    Transfers in_flight_;
    Transfers refused_;
};

} // namespace ibx::verbs
