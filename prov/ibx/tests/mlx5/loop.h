// One queue pair of a data path on the mlx5 model, with its CQ and SRQ. It can be its own peer.
#pragma once

#include <gtest/gtest.h>
#include <infiniband/mlx5dv.h>

#include <vector>

#include "link/verbs/paths/data_path.h"

namespace ibx::verbs::test {

// libmlx5's ibv_post_send and ibv_poll_cq, its extended calls, or ibx's own.
enum class Way { plain, extended, direct };

// Lets the model do all that it can.
void settle();

// The adapter, and registered memory that all loops share.
struct Bed {
    static constexpr size_t kBufferSize = 1024;
    static constexpr unsigned kBuffers = 31;

    Bed();
    ibv_sge piece(size_t offset, size_t size) const;
    std::byte* buffer(uint64_t index) { return &memory[index * kBufferSize]; }

    Adapter adapter;
    std::vector<std::byte> memory; // the receive buffers, and as much again for transfers
    Handle<ibv_mr, ibv_dereg_mr> region;
};

class Loop {
public:
    static constexpr unsigned kCqEntries = 255;

    Loop(Bed& bed, Way way);
    void connect_to(const Loop& peer);

    void post_frame(Bytes frame);
    void post_chain(ibv_send_wr& first);
    void post_receive(uint64_t buffer);
    // All that have come, by polls for one and for many in turn.
    std::vector<ibv_wc> take_completions();
    // Exchanges the two oldest CQEs if both are receives, as if they had come from two peers in the other
    // order.
    void swap_arrivals() const;
    void destroy_qp() { qp_.reset(); }
    // Whether the CQ has woken its channel since the last call.
    bool woke();
    void arm();

    const mlx5_wqe_srq_next_seg& receive_wqe(size_t index) const {
        return *reinterpret_cast<mlx5_wqe_srq_next_seg*>(static_cast<std::byte*>(receives.buf) +
                                                         index * receives.stride);
    }
    ibv_cq* cq() const { return cq_.get(); }
    ibv_qp* qp() const { return qp_.get(); }

    mlx5dv_qp sends{};
    mlx5dv_srq receives{};
    mlx5dv_cq completions{};

private:
    Bed& bed_;
    std::shared_ptr<DataPath> path_;
    std::shared_ptr<ibv_comp_channel> channel_;
    std::shared_ptr<ibv_cq> cq_;
    std::shared_ptr<ibv_srq> srq_;
    std::shared_ptr<ibv_qp> qp_;
    DataCalls calls_;
    Way way_;
    unsigned events_ = 0;
    unsigned polls_ = 0;
};

} // namespace ibx::verbs::test
