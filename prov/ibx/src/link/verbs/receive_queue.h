#pragma once

#include "link/verbs/cq.h"
#include "link/verbs/wire.h"
#include "memory/buffer_pool.h"

// A link's receive buffers, in either of two modes: one shared receive queue (SRQ) for all peers, or a
// private set for each QP. Both repost in chains, with WRs that are built once.
namespace ibx::verbs {

// A buffer with its work request, which is built once. The wr_id is the address of this.
struct ReceiveBuffer {
    void adopt(PoolBuffer& from_pool, uint32_t size = kBufferSize) {
        memory = &from_pool;
        sge = {reinterpret_cast<uintptr_t>(memory->data), size, memory->keys.local};
        wr = {.wr_id = reinterpret_cast<uintptr_t>(this), .sg_list = &sge, .num_sge = 1};
    }
    const std::byte* data() const { return reinterpret_cast<const std::byte*>(sge.addr); }

    ibv_recv_wr wr;
    ibv_sge sge;
    PoolBuffer* memory;
};

inline ReceiveBuffer& buffer_of(const ibv_wc& completion) {
    return *reinterpret_cast<ReceiveBuffer*>(completion.wr_id);
}

// Buffers that wait to be posted, as one chain.
class ReceiveChain {
public:
    void push(ReceiveBuffer& buffer) {
        buffer.wr.next = std::exchange(first_, &buffer.wr);
        ++size_;
    }
    ReceiveBuffer& pop() {
        --size_;
        return *reinterpret_cast<ReceiveBuffer*>(std::exchange(first_, first_->next)->wr_id);
    }
    unsigned size() const { return size_; }

    // Each posts all, or gives false and keeps the rest.
    bool post(DataCalls::PostShared verb, ibv_srq* queue) noexcept { return post_with(verb, queue); }
    bool post(ibv_qp* queue) noexcept { return post_with(ibv_post_recv, queue); }

private:
    bool post_with(auto verb, auto* queue) noexcept {
        ibv_recv_wr* bad_wr = nullptr;
        const bool posted = !first_ || verb(queue, first_, &bad_wr) == 0;
        first_ = posted ? nullptr : bad_wr;
        size_ = 0;
        for (const ibv_recv_wr* left = first_; left; left = left->next) ++size_;
        return posted;
    }

    ibv_recv_wr* first_ = nullptr;
    unsigned size_ = 0;
};

// The SRQ holds fewer buffers than the peers have credits. A sender that finds it empty gets an RNR NAK and
// retries, and the SRQ limit event makes it grow.
class Srq {
public:
    static constexpr unsigned kFewestBuffers = 32;

    Srq(const Adapter& adapter, Cq& cq, BufferPool& pool);

    // True when enough buffers have come back to call repost().
    bool give_back(ReceiveBuffer& buffer) {
        spent_.push(buffer);
        return spent_.size() >= repost_batch_;
    }
    void repost() noexcept { spent_.post(post_, get()); }

    // Handles the SRQ limit event. It never grows much past the frames that the peers can have in flight.
    void grow(size_t peers, unsigned window) noexcept;
    // Asks for the limit event, which fires only once, if there is a reason to grow.
    void arm_limit(size_t peers, unsigned window) noexcept;

    ibv_srq* get() const { return srq_.get(); }
    // Keeps the CQ alive too, and so all that a queue pair needs.
    const std::shared_ptr<ibv_srq>& shared() const { return srq_; }
    unsigned size() const { return size_; }

private:
    static constexpr unsigned kShortestRepost = 16;
    static constexpr unsigned kLongestRepost = 32;

    static size_t enough_for(size_t credits) { return credits + kLongestRepost + Cq::kBatch; }
    void add_buffers(size_t wanted) noexcept;

    BufferPool& pool_;
    DataCalls::PostShared post_;
    ReceiveChain spent_;
    unsigned repost_batch_ = kShortestRepost;
    unsigned most_;
    unsigned size_ = 0;
    std::unique_ptr<ReceiveBuffer[]> buffers_; // room for the most
    bool limit_armed_ = false;
    std::shared_ptr<ibv_srq> srq_;
};

// One peer's own buffers: one for each credit, and the reserve for NOOPs. It outlives its queue pair.
class PrivateReceives {
public:
    PrivateReceives(Cq& cq, BufferPool& pool) : cq_(cq), pool_(pool) {}
    PrivateReceives(const PrivateReceives&) = delete;
    ~PrivateReceives();

    void post_all(ibv_qp* queue, unsigned count); // throws Failure

    void give_back(ReceiveBuffer& buffer) { spent_.push(buffer); }
    unsigned spent() const { return spent_.size(); }
    bool repost(ibv_qp* queue) noexcept { return spent_.post(queue); }

private:
    Cq& cq_;
    BufferPool& pool_;
    ReceiveChain spent_;
    std::unique_ptr<ReceiveBuffer[]> buffers_;
    unsigned size_ = 0;
    unsigned cq_entries_held_ = 0;
};

} // namespace ibx::verbs
