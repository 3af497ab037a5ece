#pragma once

#include "link/verbs/completion_queue.h"
#include "memory/buffer_pool.h"

// The two ways of having receive buffers. A receive's wr_id is the address of its PoolBuffer.
namespace ibx::verbs {

inline PoolBuffer& buffer_of(const ibv_wc& completion) {
    return *reinterpret_cast<PoolBuffer*>(completion.wr_id);
}

// Receive buffers that wait to be posted.
class BufferStack {
public:
    void push(PoolBuffer& buffer) {
        buffer.next = std::exchange(top_, &buffer);
        ++size_;
    }
    PoolBuffer& pop() {
        --size_;
        return *std::exchange(top_, top_->next);
    }
    unsigned size() const { return size_; }

private:
    PoolBuffer* top_ = nullptr;
    unsigned size_ = 0;
};

// Prebuilt receive work requests. Each call posts all the buffers, or gives false and leaves the rest.
class ReceiveChain {
public:
    ReceiveChain();
    ReceiveChain(const ReceiveChain&) = delete;

    bool post(ibv_srq* queue, BufferStack& buffers) noexcept;
    bool post(ibv_qp* queue, BufferStack& buffers) noexcept;

private:
    static constexpr unsigned kLength = 32;

    struct Slot {
        ibv_recv_wr request;
        ibv_sge entry;
    };

    bool post_with(auto verb, BufferStack& buffers) noexcept;

    std::array<Slot, kLength> slots_{};
};

// One queue for all peers. It holds fewer buffers than they have credits: a sender that finds it empty
// retries, and the adapter's limit event makes it grow.
class SharedReceives {
public:
    static constexpr unsigned kFewestBuffers = 32;

    SharedReceives(const Adapter& adapter, CompletionQueue& completions, BufferPool& pool,
                   ReceiveChain& chain);

    // True when enough buffers have come back to call repost().
    bool give_back(PoolBuffer& buffer) {
        spent_.push(buffer);
        return spent_.size() >= kRepostBatch;
    }
    void repost() noexcept { chain_.post(get(), spent_); }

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
    ReceiveChain& chain_;
    BufferStack spent_;
    unsigned most_;
    unsigned size_ = 0;
    bool watching_ = false;
    Handle<ibv_srq, ibv_destroy_srq> queue_;
};

// One peer's own buffers: one for each credit, and the reserve for NOOPs. It outlives its queue pair.
class PrivateReceives {
public:
    PrivateReceives(CompletionQueue& completions, BufferPool& pool, ReceiveChain& chain);
    PrivateReceives(const PrivateReceives&) = delete;
    ~PrivateReceives();

    void stock(ibv_qp* queue, unsigned count); // throws Failure

    void give_back(PoolBuffer& buffer) { spent_.push(buffer); }
    unsigned spent() const { return spent_.size(); }
    bool repost(ibv_qp* queue) noexcept { return chain_.post(queue, spent_); }
    bool repost_one(ibv_qp* queue, PoolBuffer& buffer) noexcept;

private:
    CompletionQueue& completions_;
    BufferPool& pool_;
    ReceiveChain& chain_;
    BufferStack spent_;
    std::vector<PoolBuffer*> owned_;
    unsigned completions_held_ = 0;
};

} // namespace ibx::verbs
