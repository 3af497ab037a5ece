#include "link/verbs/paths/mlx5/completion_ring.h"

#include <bit>
#include <cstring>
#include <span>

#include "link/verbs/paths/data_path.h"

namespace ibx::verbs::mlx5 {
namespace {

constexpr int kConsumerRecord = 0;
constexpr int kArmRecord = 1;
constexpr uint32_t kLow24Bits = (1 << 24) - 1;
constexpr size_t kShortScatter = 32;

uint8_t opcode_of(const mlx5_cqe64& entry) { return entry.op_own >> 4; }
uint32_t qp_num_of(const mlx5_cqe64& entry) { return be32toh(entry.sop_drop_qpn) & kLow24Bits; }

ibv_wc_status status_of(const mlx5_cqe64& failed) {
    constexpr std::pair<uint8_t, ibv_wc_status> kStatuses[] = {
        {MLX5_CQE_SYNDROME_LOCAL_LENGTH_ERR, IBV_WC_LOC_LEN_ERR},
        {MLX5_CQE_SYNDROME_LOCAL_QP_OP_ERR, IBV_WC_LOC_QP_OP_ERR},
        {MLX5_CQE_SYNDROME_LOCAL_PROT_ERR, IBV_WC_LOC_PROT_ERR},
        {MLX5_CQE_SYNDROME_WR_FLUSH_ERR, IBV_WC_WR_FLUSH_ERR},
        {MLX5_CQE_SYNDROME_BAD_RESP_ERR, IBV_WC_BAD_RESP_ERR},
        {MLX5_CQE_SYNDROME_LOCAL_ACCESS_ERR, IBV_WC_LOC_ACCESS_ERR},
        {MLX5_CQE_SYNDROME_REMOTE_INVAL_REQ_ERR, IBV_WC_REM_INV_REQ_ERR},
        {MLX5_CQE_SYNDROME_REMOTE_ACCESS_ERR, IBV_WC_REM_ACCESS_ERR},
        {MLX5_CQE_SYNDROME_REMOTE_OP_ERR, IBV_WC_REM_OP_ERR},
        {MLX5_CQE_SYNDROME_TRANSPORT_RETRY_EXC_ERR, IBV_WC_RETRY_EXC_ERR},
        {MLX5_CQE_SYNDROME_RNR_RETRY_EXC_ERR, IBV_WC_RNR_RETRY_EXC_ERR},
        {MLX5_CQE_SYNDROME_REMOTE_ABORTED_ERR, IBV_WC_REM_ABORT_ERR}};
    mlx5_err_cqe error;
    std::memcpy(&error, &failed, sizeof error);
    for (const auto& [syndrome, status] : kStatuses) {
        if (syndrome == error.syndrome) return status;
    }
    return IBV_WC_GENERAL_ERR;
}

} // namespace

// The adapter writes an owner bit of 0 in its first round of the ring. With all of them 1 at the start, that
// bit alone tells a new entry.
void CompletionRing::attach(const mlx5dv_cq& queue) {
    entries_ = static_cast<Cqe*>(queue.buf);
    count_shift_ = std::countr_zero(queue.cqe_cnt);
    mask_ = queue.cqe_cnt - 1;
    number_ = queue.cqn;
    records_ = queue.dbrec;
    doorbell_page_ = static_cast<std::byte*>(queue.cq_uar);
    for (Cqe& entry : std::span(entries_, queue.cqe_cnt)) entry.fields.op_own |= MLX5_CQE_OWNER_MASK;
}

inline bool CompletionRing::has_entry() const {
    const uint8_t last_byte = __atomic_load_n(&next_entry().fields.op_own, __ATOMIC_ACQUIRE);
    if ((last_byte ^ consumed_ >> count_shift_) & MLX5_CQE_OWNER_MASK) return false;
    order_loads();
    return true;
}

// A frame in the CQE is copied out, since the adapter may write there again before the frame is used.
inline void CompletionRing::read_receive(const Cqe& entry, ibv_wc& completion) {
    const uint16_t index = be16toh(entry.fields.wqe_counter);
    completion.wr_id = receives.take_back(index);
    completion.status = IBV_WC_SUCCESS;
    completion.byte_len = be32toh(entry.fields.byte_cnt);
    completion.qp_num = qp_num_of(entry.fields);
    if (entry.fields.op_own & MLX5_INLINE_SCATTER_64) [[likely]] {
        std::memcpy(receives.buffer_of(index), entry.long_scatter, sizeof entry.long_scatter);
    } else if (entry.fields.op_own & MLX5_INLINE_SCATTER_32) {
        std::memcpy(receives.buffer_of(index), &entry.fields, kShortScatter);
    }
}

// False for a kind of entry that this CQ cannot get. A peer is free to add immediate data, which is ignored.
// A READ's data is never in its CQE, since a QP has to ask for that.
bool CompletionRing::read_other(const Cqe& entry, ibv_wc& completion) {
    const mlx5_cqe64& fields = entry.fields;
    const uint8_t opcode = opcode_of(fields);
    completion.qp_num = qp_num_of(fields);
    if (opcode == MLX5_CQE_REQ || opcode == MLX5_CQE_REQ_ERR) {
        const SendRing* const ring = sends.find(completion.qp_num);
        completion.wr_id = ring ? ring->id_at(be16toh(fields.wqe_counter)) : DataCalls::kFrameId;
        completion.status = opcode == MLX5_CQE_REQ ? IBV_WC_SUCCESS : status_of(fields);
    } else if (opcode == MLX5_CQE_RESP_ERR) {
        completion.wr_id = receives.take_back(be16toh(fields.wqe_counter));
        completion.status = status_of(fields);
    } else if (opcode <= MLX5_CQE_RESP_SEND_INV) {
        read_receive(entry, completion);
    } else {
        return false;
    }
    return true;
}

// The first has been written.
[[gnu::noinline]] int CompletionRing::read_entries(int most, ibv_wc* completions) {
    int count = 0;
    do {
        const Cqe& entry = next_entry();
        if (opcode_of(entry.fields) == MLX5_CQE_RESP_SEND) {
            read_receive(entry, completions[count]);
        } else if (!read_other(entry, completions[count])) {
            return -1;
        }
        ++consumed_;
    } while (++count < most && has_entry());
    release_entries();
    return count;
}

int CompletionRing::poll(ibv_cq* cq, int most, ibv_wc* completions) {
    CompletionRing& ring = *static_cast<CompletionRing*>(cq->cq_context);
    return ring.has_entry() ? ring.read_entries(most, completions) : 0;
}

int CompletionRing::poll_one(ibv_cq* cq, int /*most*/, ibv_wc* completion) {
    CompletionRing& ring = *static_cast<CompletionRing*>(cq->cq_context);
    const Cqe& entry = ring.next_entry();
    if (!ring.has_entry()) return 0;
    if (opcode_of(entry.fields) != MLX5_CQE_RESP_SEND) [[unlikely]]
        return ring.read_entries(1, completion);
    ring.read_receive(entry, *completion);
    ++ring.consumed_;
    ring.release_entries();
    return 1;
}

inline void CompletionRing::release_entries() {
    order_loads_before_stores();
    set_record(&records_[kConsumerRecord], consumed_ & kLow24Bits);
}

// The adapter ignores an arming that does not carry the number of its events so far, modulo 4.
void CompletionRing::arm(unsigned events) {
    events_ += events;
    const uint32_t request = events_ % 4 << 28 | MLX5_CQ_DB_REQ_NOT | (consumed_ & kLow24Bits);
    set_record(&records_[kArmRecord], request);
    flush_stores();
    *reinterpret_cast<volatile uint64_t*>(doorbell_page_ + MLX5_CQ_DOORBELL) =
        htobe64(uint64_t{request} << 32 | number_);
    flush_stores();
}

} // namespace ibx::verbs::mlx5
