#pragma once

#include "link/verbs/adapter.h"

// How a link's work requests reach the adapter, and its completions come back. A path creates the link's
// queues, and gives the calls to use on them. This one goes through the driver, and mlx5/ has one that does
// not. Only mlx5 and Soft-RoCE get the extended verbs, since those of other drivers are faulty or
// untried; see docs/mlx5.md.
namespace ibx::verbs {

// Most have the form of the verbs that they stand for, so the plainest ones are the driver's own.
struct DataCalls {
    using PostChain = int (*)(ibv_qp*, ibv_send_wr*, ibv_send_wr**);
    // An unsignalled inline SEND, with the wr_id kFrameId. `prebuilt` is one, but for its only SGE. Whatever
    // the size, kReadAhead bytes of the frame may be read.
    using PostFrame = int (*)(ibv_qp*, const std::byte* frame, size_t size, ibv_send_wr& prebuilt);
    using PostShared = int (*)(ibv_srq*, ibv_recv_wr*, ibv_recv_wr**);
    // Sets only wr_id, status, qp_num and, for a receive that succeeded, byte_len.
    using Poll = int (*)(ibv_cq*, int, ibv_wc*);

    static constexpr uint64_t kFrameId = 1;
    static constexpr size_t kReadAhead = 64;

    PostChain post_chain;
    PostFrame post_frame;
    PostShared post_shared;
    Poll poll;
    Poll poll_one; // for a count of 1
};

// All of its queues are used under one lock. Each keeps it alive. What is not noexcept throws Failure.
class DataPath : public std::enable_shared_from_this<DataPath> {
public:
    explicit DataPath(const Adapter& adapter);
    virtual ~DataPath() = default;

    // Call these three once each, in this order. The first two settle calls().
    std::shared_ptr<ibv_cq> create_cq(unsigned entries, const std::shared_ptr<ibv_comp_channel>& channel);
    SendLimits probe_limits(ibv_cq* cq);
    std::shared_ptr<ibv_srq> create_srq(unsigned entries, const std::shared_ptr<ibv_cq>& cq);
    // Null, with errno set, if the adapter refuses. `queues` keeps alive those that `wanted` names.
    std::shared_ptr<ibv_qp> create_qp(const ibv_qp_init_attr& wanted, std::shared_ptr<const void> queues);

    // As ibv_req_notify_cq, after `events` more have been read from the CQ's channel.
    virtual bool arm(ibv_cq* cq, unsigned events) noexcept;
    const DataCalls& calls() const { return calls_; }
    enum class Posting { plain, extended, mlx5 };
    virtual Posting posting() const { return extended_sends_ ? Posting::extended : Posting::plain; }

protected:
    bool has_thread_domain() const { return pd_ != adapter_.shared_pd(); }
    static ibv_cq_init_attr_ex extended_cq_attr(unsigned entries, ibv_comp_channel* channel);

    const Adapter& adapter_;
    DataCalls calls_;

private:
    virtual ibv_cq* open_cq(unsigned entries, ibv_comp_channel* channel);
    virtual void use_extended_sends();
    // Each is told of a new queue. The second gives what the QP has to keep alive, `queues` among it.
    virtual void adopt(ibv_srq* /*srq*/) {}
    virtual std::shared_ptr<const void> adopt(ibv_qp* /*qp*/, std::shared_ptr<const void> queues) {
        return queues;
    }

    ibv_qp* open_qp(const ibv_qp_init_attr& wanted, bool extended) const;

    std::shared_ptr<ibv_pd> pd_; // a parent domain with a thread domain, or else the adapter's own
    std::shared_ptr<ibv_comp_channel> channel_;
    bool extended_sends_ = false;
};

} // namespace ibx::verbs
