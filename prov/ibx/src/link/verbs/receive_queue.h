#pragma once

#include "link/verbs/cq.h"
#include "link/verbs/wire.h"
#include "memory/buffer_pool.h"

// The two ways of having receive buffers.
namespace ibx::verbs {

// A buffer with its work request, which is built once. The wr_id is the address of this.
struct ReceiveBuffer {
    void adopt(PoolBuffer& from_pool) {
        memory = &from_pool;
        entry = {reinterpret_cast<uintptr_t>(memory->data), kBufferSize, memory->keys.local};
        request = {.wr_id = reinterpret_cast<uintptr_t>(this), .sg_list = &entry, .num_sge = 1};
    }
    const std::byte* data() const { return reinterpret_cast<const std::byte*>(entry.addr); }

    ibv_recv_wr request;
    ibv_sge entry;
    PoolBuffer* memory;
};

inline ReceiveBuffer& buffer_of(const ibv_wc& completion) {
    return *reinterpret_cast<ReceiveBuffer*>(completion.wr_id);
}

// Buffers that wait to be posted, as one chain.
class ReceiveChain {
public:
    void push(ReceiveBuffer& buffer) {
        buffer.request.next = std::exchange(first_, &buffer.request);
        ++size_;
    }
    unsigned size() const { return size_; }

    // Each posts all, or gives false and keeps the rest.
    bool post(ibv_srq* queue) noexcept { return post_with(ibv_post_srq_recv, queue); }
    bool post(ibv_qp* queue) noexcept { return post_with(ibv_post_recv, queue); }

private:
    bool post_with(auto verb, auto* queue) noexcept {
        ibv_recv_wr* refused = nullptr;
        const bool posted = !first_ || verb(queue, first_, &refused) == 0;
        first_ = posted ? nullptr : refused;
        size_ = 0;
        for (const ibv_recv_wr* left = first_; left; left = left->next) ++size_;
        return posted;
    }

    ibv_recv_wr* first_ = nullptr;
    unsigned size_ = 0;
};

// One queue for all peers. It holds fewer buffers than they have credits: a sender that finds it empty
// retries, and the adapter's limit event makes it grow.
class Srq {
public:
    static constexpr unsigned kFewestBuffers = 32;

    Srq(const Adapter& adapter, Cq& completions, BufferPool& pool);

    // True when enough buffers have come back to call repost().
    bool give_back(ReceiveBuffer& buffer) {
        spent_.push(buffer);
        return spent_.size() >= kRepostBatch;
    }
    void repost() noexcept { spent_.post(get()); }

    // Answers the limit event. More buffers than the peers have `credits` would be of no use.
    void grow(size_t credits) noexcept;
    // Asks for the limit event, which fires only once.
    void watch_level() noexcept;

    ibv_srq* get() const { return queue_.get(); }
    unsigned size() const { return size_; }

private:
    static constexpr unsigned kRepostBatch = 16;

    void add_buffers(size_t wanted) noexcept;

    BufferPool& pool_;
    ReceiveChain spent_;
    unsigned most_;
    unsigned size_ = 0;
    std::unique_ptr<ReceiveBuffer[]> buffers_; // room for the most
    bool watching_ = false;
    Handle<ibv_srq, ibv_destroy_srq> queue_;
};

// One peer's own buffers: one for each credit, and the reserve for NOOPs. It outlives its queue pair.
class PrivateReceives {
public:
    PrivateReceives(Cq& completions, BufferPool& pool);
    PrivateReceives(const PrivateReceives&) = delete;
    ~PrivateReceives();

    void stock(ibv_qp* queue, unsigned count); // throws Failure

    void give_back(ReceiveBuffer& buffer) { spent_.push(buffer); }
    unsigned spent() const { return spent_.size(); }
    bool repost(ibv_qp* queue) noexcept { return spent_.post(queue); }
    static bool repost_one(ibv_qp* queue, ReceiveBuffer& buffer) noexcept;

private:
    Cq& completions_;
    BufferPool& pool_;
    ReceiveChain spent_;
    std::unique_ptr<ReceiveBuffer[]> buffers_;
    unsigned size_ = 0;
    unsigned completions_held_ = 0;
};

} // namespace ibx::verbs
