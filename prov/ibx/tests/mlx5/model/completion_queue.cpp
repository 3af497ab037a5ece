// Writes CQEs, and wakes whoever has armed their queue.
#include <rdma/ib_user_verbs.h>

#include <bit>

#include "mlx5/model/engine.h"

namespace ibx::mlx5_model {
namespace {

constexpr int kConsumerDoorbell = 0;
constexpr int kArmDoorbell = 1;
constexpr uint32_t kIndexMask = (1 << 24) - 1;
// The driver never reads the record back, so the model marks it as seen with a value that no arming has.
constexpr __be32 kArmingTaken = ~0U;

uint8_t syndrome_of(ibv_wc_status status) {
    static const auto& kSyndromes = *new std::map<ibv_wc_status, uint8_t>{
        {IBV_WC_LOC_LEN_ERR, MLX5_CQE_SYNDROME_LOCAL_LENGTH_ERR},
        {IBV_WC_LOC_PROT_ERR, MLX5_CQE_SYNDROME_LOCAL_PROT_ERR},
        {IBV_WC_WR_FLUSH_ERR, MLX5_CQE_SYNDROME_WR_FLUSH_ERR},
        {IBV_WC_REM_INV_REQ_ERR, MLX5_CQE_SYNDROME_REMOTE_INVAL_REQ_ERR},
        {IBV_WC_REM_ACCESS_ERR, MLX5_CQE_SYNDROME_REMOTE_ACCESS_ERR},
        {IBV_WC_REM_OP_ERR, MLX5_CQE_SYNDROME_REMOTE_OP_ERR},
        {IBV_WC_RETRY_EXC_ERR, MLX5_CQE_SYNDROME_TRANSPORT_RETRY_EXC_ERR},
        {IBV_WC_RNR_RETRY_EXC_ERR, MLX5_CQE_SYNDROME_RNR_RETRY_EXC_ERR}};
    return kSyndromes.at(status);
}

uint8_t entry_opcode(const ibv_wc& completion) {
    const bool is_send = std::bit_cast<Ticket>(completion.wr_id).is_send;
    if (completion.status != IBV_WC_SUCCESS) return is_send ? MLX5_CQE_REQ_ERR : MLX5_CQE_RESP_ERR;
    if (is_send) return MLX5_CQE_REQ;
    return completion.wc_flags & IBV_WC_WITH_IMM ? MLX5_CQE_RESP_SEND_IMM : MLX5_CQE_RESP_SEND;
}

} // namespace

int CompletionChannel::read(void* event) {
    if (!is_readable(events.descriptor())) return EAGAIN;
    return events.fetch("ibv_get_cq_event",
                        [event](Cq* cq) {
                            ++cq->wakeups_reported;
                            *static_cast<ib_uverbs_comp_event_desc*>(event) = {cq->user_handle};
                        }) == 0
               ? 0
               : errno;
}

Cq::Cq(ibv_cq* simulated, const mlx5_ib_create_cq& shape, std::shared_ptr<CompletionChannel> channel)
    : simulated_(simulated),
      channel_(std::move(channel)),
      ring_(pointer_to<std::byte>(shape.buf_addr)),
      doorbells_(pointer_to<__be32>(shape.db_addr)),
      entries_(simulated->cqe + 1),
      entry_size_(shape.cqe_size) {
    simulated->cq_context = static_cast<Subject*>(this);
    doorbells_[kArmDoorbell] = kArmingTaken;
    engine().cqs.insert(this);
}

Cq::~Cq() {
    engine().cqs.erase(this);
    if (channel_) channel_->events.extract(this);
}

bool Cq::write_entries() {
    const uint32_t before = produced_;
    for (ibv_wc completion; ibv_poll_cq(simulated(), 1, &completion) > 0;) write_entry(completion);
    take_arming();
    // An entry that was there before the arming wakes too, if the consumer had not got to it.
    if (armed_at_ && armed_at_ != (produced_ & kIndexMask)) {
        armed_at_.reset();
        ++wakeups_;
        if (channel_) channel_->events.push(this, this);
    }
    return produced_ != before;
}

// An arming carries the number of wake-ups that its caller has seen, modulo 4. A stale one does nothing.
void Cq::take_arming() {
    if (__atomic_load_n(&doorbells_[kArmDoorbell], __ATOMIC_ACQUIRE) == kArmingTaken) return;
    const uint32_t arming =
        be32toh(__atomic_exchange_n(&doorbells_[kArmDoorbell], kArmingTaken, __ATOMIC_ACQ_REL));
    if (arming & MLX5_CQ_DB_REQ_NOT_SOL) sim::violation("not-simulated", "arming for solicited events only");
    if (arming >> 28 == wakeups_ % 4) armed_at_ = arming & kIndexMask;
}

void Cq::write_entry(const ibv_wc& completion) {
    mlx5_cqe64& entry = next_entry();
    const uint8_t scatter = Qp::numbered(completion.qp_num).describe(completion, entry);
    if (completion.status != IBV_WC_SUCCESS)
        reinterpret_cast<mlx5_err_cqe&>(entry).syndrome = syndrome_of(completion.status);
    publish(entry, entry_opcode(completion), scatter);
}

// The second half of a long entry is the usual one.
mlx5_cqe64& Cq::next_entry() {
    const uint32_t consumed = be32toh(__atomic_load_n(&doorbells_[kConsumerDoorbell], __ATOMIC_ACQUIRE));
    if (!ignores_overrun && ((produced_ - consumed) & kIndexMask) >= entries_)
        sim::violation("cq-overrun", "the consumer's doorbell record is a whole ring behind");
    std::byte* const start = ring_ + size_t{produced_ % entries_} * entry_size_;
    std::memset(start, 0, entry_size_ - 1);
    return *(reinterpret_cast<mlx5_cqe64*>(start + entry_size_) - 1);
}

// The owner bit flips with each round of the ring.
void Cq::publish(mlx5_cqe64& entry, uint8_t opcode, uint8_t flags) {
    __atomic_store_n(&entry.op_own, opcode << 4 | flags | (produced_++ / entries_ % 2), __ATOMIC_RELEASE);
}

// A last entry in the old ring tells the driver how far to copy.
int Cq::resize(uint32_t entries, std::byte* ring) {
    if (const int error = ibv_resize_cq(simulated(), int(entries))) return error;
    publish(next_entry(), MLX5_CQE_RESIZE_CQ, 0);
    ring_ = ring;
    entries_ = entries + 1;
    return 0;
}

} // namespace ibx::mlx5_model
