#include "link/verbs/paths/mlx5/direct_path.h"

#include <cstdlib>

#include "link/verbs/paths/mlx5/completion_ring.h"
#include "support/failure.h"

namespace ibx::verbs::mlx5 {
namespace {

void require(bool holds, const char* cause) {
    if (!holds) fail(FI_EOPNOTSUPP, cause);
}

// As libmlx5 reads its own settings.
bool is_set(const char* variable) {
    const char* value = std::getenv(variable);
    return value && std::string_view(value) != "0";
}

class DirectPath final : public DataPath {
public:
    explicit DirectPath(const Adapter& adapter) : DataPath(adapter) {
        // The driver's own lock would have to guard a register that other QPs share.
        require(has_thread_domain(), "the adapter grants no thread domain");
        if (is_set("MLX5_SHUT_UP_BF")) doorbell_.longest_copy = 0;
        calls_ = {SendRing::post_chain, SendRing::post_frame, ReceiveRing::post, CompletionRing::poll,
                  CompletionRing::poll_one};
    }

    bool arm(ibv_cq* /*cq*/, unsigned events) noexcept override {
        completions_.arm(events);
        return true;
    }
    Posting posting() const override { return Posting::mlx5; }

private:
    // Lives until its QP has been destroyed.
    struct Sender {
        Sender(DirectPath& owner, const mlx5dv_qp& queue, uint32_t qp_num, std::shared_ptr<const void> kept)
            : path(owner), number(qp_num), ring(queue, qp_num, owner.doorbell_), queues(std::move(kept)) {
            path.completions_.sends.add(number, ring);
        }
        Sender(const Sender&) = delete;
        ~Sender() { path.completions_.sends.remove(number); }

        DirectPath& path;
        uint32_t number;
        SendRing ring;
        std::shared_ptr<const void> queues;
    };

    void expose(mlx5dv_obj queue, mlx5dv_obj_type kind) const {
        require(adapter_.mlx5_library().init_obj(&queue, kind) == 0, "libmlx5 does not expose its queues");
    }

    ibv_cq* open_cq(unsigned entries, ibv_comp_channel* channel) override {
        ibv_cq_init_attr_ex wanted = extended_cq_attr(entries, channel);
        wanted.cq_context = &completions_;
        mlx5dv_cq_init_attr long_entries{.comp_mask = MLX5DV_CQ_INIT_ATTR_MASK_CQE_SIZE,
                                         .cqe_size = sizeof(CompletionRing::Cqe)};
        Handle<ibv_cq, ibv_destroy_cq> cq(
            ibv_cq_ex_to_cq(adapter_.mlx5_library().create_cq(adapter_.context(), &wanted, &long_entries)));
        if (!cq) return nullptr;
        mlx5dv_cq queue{};
        expose({.cq = {cq.get(), &queue}}, MLX5DV_OBJ_CQ);
        completions_.attach(queue);
        return cq.release();
    }

    void use_extended_sends() override {}

    void adopt(ibv_srq* srq) override {
        mlx5dv_srq queue{};
        expose({.srq = {srq, &queue}}, MLX5DV_OBJ_SRQ);
        require(queue.stride == sizeof(ReceiveRing::Wqe), "libmlx5 has made receive WQEs of an unknown size");
        completions_.receives = ReceiveRing(queue);
        srq->srq_context = &completions_.receives;
    }

    std::shared_ptr<const void> adopt(ibv_qp* qp, std::shared_ptr<const void> queues) override {
        mlx5dv_qp queue{};
        expose({.qp = {qp, &queue}}, MLX5DV_OBJ_QP);
        auto sender = std::make_shared<Sender>(*this, queue, qp->qp_num, std::move(queues));
        qp->qp_context = &sender->ring;
        return sender;
    }

    CompletionRing completions_;
    DoorbellRegister doorbell_;
};

} // namespace

// Private receives make the CQ grow, which only the driver can do, and only for a CQ that it polls.
std::shared_ptr<DataPath> open_direct_path(const Adapter& adapter, bool private_receives) {
    require(kHasBarriers, "it needs an x86-64 or 64-bit Arm processor");
    require(!private_receives, "it needs shared receive buffers, and FI_IBX_RECEIVE_BUFFERS is strict");
    require(!std::getenv("MLX5_QP_SIGNATURE") && !std::getenv("MLX5_SRQ_SIGNATURE"),
            "it signs no WQEs, and MLX5_QP_SIGNATURE or MLX5_SRQ_SIGNATURE is set");
    return std::make_shared<DirectPath>(adapter);
}

} // namespace ibx::verbs::mlx5
