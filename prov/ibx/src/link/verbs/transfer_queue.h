#pragma once

#include "link/verbs/send_queue.h"

// Turns one connection's transfers into RDMA READ and WRITE WRs, in order, and tells when they have finished.
// It owns their bounce buffers while they run.
namespace ibx::verbs {

constexpr uint32_t kPsnMask = (1 << 24) - 1;

// What a queue pair that has broken knows of the peer's packets. It tells the peer, whose writes these were.
struct Arrivals {
    enum class Kind : uint8_t { none, counted, unknown };

    Kind kind = Kind::none;
    uint32_t packets = 0; // modulo 2^24
};

// The transfers that a broken queue pair had not finished, oldest first.
class Stranded {
public:
    // How many of a write's first bytes have landed, if that can be known.
    std::optional<uint64_t> landed(const Transfer& write, Arrivals at_peer) const;
    // Whether the queue pair may have broken because the peer refused this one. iWARP need not say so.
    bool may_be_refused(const Transfer& transfer) const;

    List<Transfer, Transfer> transfers;

private:
    friend class TransferQueue;

    uint64_t most_missing_ = 0; // packets
    uint32_t packets_ = 0;
    uint32_t max_wr_bytes_ = 0;
    int sges_ = 0;
    uint8_t mtu_shift_ = 0;
    bool iwarp_ = false;
};

class TransferQueue {
public:
    enum class Outcome { added, no_room, no_buffer, too_early };

    TransferQueue(SendPath& path, SendQueue& sends) : path_(path), sends_(sends) {}

    // The fast path, for an inline write of one fragment when none is waiting. False if it does not apply.
    bool add_if_inline(Transfer& transfer);

    void push(Transfer& transfer);
    bool has_waiting() const { return !waiting_.empty(); }
    bool has_in_flight() const { return !in_flight_.empty(); }
    bool has_started() const { return has_in_flight() || !refused_.empty(); }
    bool has_write_in_flight() const;
    unsigned room_for_next() const;

    // Adds the oldest waiting transfer to the chain. Only a very long one may go in part.
    Outcome add_next();

    // The oldest transfer if it has finished, or else any that the peer has refused.
    Transfer* take_finished();

    // Marks the transfer that this WR belongs to as refused by the peer's adapter. One that is tentative
    // stays in its place, and is stranded with its error.
    void refuse_wr(uint64_t sequence);

    // The queue pair has stopped, and all that finished has been taken.
    void strand(Stranded& stranded);
    // The queue pair is gone.
    void abandon();

private:
    using Transfers = List<Transfer, Transfer>;

    // The peer's PSN says how much of a write has landed only if it is known to have moved before that.
    bool is_too_early(const Transfer& transfer) const {
        return sends_.retired() == 0 && transfer.once && !path_.iwarp;
    }
    bool is_inline(const Transfer& transfer) const;
    bool take_bounce_buffer(Transfer& transfer);
    bool add_wrs(Transfer& transfer, const Fragment* local);
    inline void set_in_flight(Transfer& transfer, bool is_inline);
    inline void release(Transfer& transfer);

    SendPath& path_;
    SendQueue& sends_;
    Transfers waiting_;
    Transfers in_flight_;
    Transfers refused_;
};

} // namespace ibx::verbs
