#pragma once

#include "link/verbs/paths/mlx5/receive_ring.h"
#include "link/verbs/paths/mlx5/send_ring.h"
#include "link/verbs/qp_table.h"

// The CQ. Its entries are of the long kind, so a frame of up to 64 bytes arrives inside its CQE ("inline
// scatter"), which saves the adapter a write across the bus.
namespace ibx::verbs::mlx5 {

class CompletionRing {
public:
    struct Cqe {
        std::byte long_scatter[ReceiveRing::kLongestScatter];
        mlx5_cqe64 fields; // whose first half holds a shorter frame
    };

    void attach(const mlx5dv_cq& queue);

    // For DataCalls. The CQ's context is its ring.
    static int poll(ibv_cq* cq, int most, ibv_wc* completions);
    static int poll_one(ibv_cq* cq, int most, ibv_wc* completion);
    void arm(unsigned events);

    // The queues that complete here. A send ring goes with its QP.
    ReceiveRing receives;
    QpTable<SendRing> sends;

private:
    const Cqe& next_entry() const { return entries_[consumed_ & mask_]; }
    inline bool has_entry() const;
    inline void read_receive(const Cqe& entry, ibv_wc& completion);
    bool read_other(const Cqe& entry, ibv_wc& completion);
    int read_entries(int most, ibv_wc* completions);
    inline void release_entries();

    Cqe* entries_ = nullptr;
    uint32_t count_shift_ = 0;
    uint32_t mask_ = 0;
    uint32_t consumed_ = 0;
    uint32_t events_ = 0;
    uint32_t number_ = 0;
    __be32* records_ = nullptr;
    std::byte* doorbell_page_ = nullptr;
};

} // namespace ibx::verbs::mlx5
