// Decodes WQEs.
#include <bit>

#include "mlx5/model/engine.h"
#include "sim/queue_pair.h"

namespace ibx::mlx5_model {
namespace {

constexpr uint32_t kSegmentSize = 16;
constexpr uint32_t kSegmentCountMask = 0x3f;
constexpr uint32_t kSmallScatter = 32;
constexpr std::byte kNeverWritten{0xdd};

uint16_t counter_in(const __be32* doorbell) { return be32toh(__atomic_load_n(doorbell, __ATOMIC_ACQUIRE)); }

void require(bool kept, const char* rule) {
    if (!kept) sim::violation("mlx5-format", rule);
}

ibv_sge entry_of(const mlx5_wqe_data_seg& segment) {
    return {be64toh(segment.addr), be32toh(segment.byte_count), be32toh(segment.lkey)};
}

// Hardware does nothing for a NOP but complete it in turn, as it does for an empty WRITE.
ibv_wr_opcode verbs_opcode(uint8_t opcode) {
    static const auto& kOpcodes =
        *new std::map<uint8_t, ibv_wr_opcode>{{MLX5_OPCODE_NOP, IBV_WR_RDMA_WRITE},
                                              {MLX5_OPCODE_SEND, IBV_WR_SEND},
                                              {MLX5_OPCODE_SEND_IMM, IBV_WR_SEND_WITH_IMM},
                                              {MLX5_OPCODE_RDMA_WRITE, IBV_WR_RDMA_WRITE},
                                              {MLX5_OPCODE_RDMA_READ, IBV_WR_RDMA_READ}};
    require(kOpcodes.contains(opcode), "the model has only SEND, READ, WRITE and NOP");
    return kOpcodes.at(opcode);
}

unsigned verbs_flags(uint8_t flags) {
    return (flags & MLX5_WQE_CTRL_CQ_UPDATE ? IBV_SEND_SIGNALED : 0) |
           (flags & MLX5_WQE_CTRL_SOLICITED ? IBV_SEND_SOLICITED : 0) |
           (flags & MLX5_WQE_CTRL_FENCE ? IBV_SEND_FENCE : 0);
}

// Reads the rest of a WQE, which is one inline segment or a list of pointers.
std::vector<ibv_sge> payload_of(std::span<const std::byte> rest, ibv_send_wr& request) {
    std::span<const std::byte> data = rest;
    if (const uint32_t word = be32toh(take<__be32>(data)); word & MLX5_INLINE_SEG) {
        const uint32_t size = word & ~uint32_t{MLX5_INLINE_SEG};
        require(size <= data.size() && data.size() - size < kSegmentSize, "inline data does not end its WQE");
        request.send_flags |= IBV_SEND_INLINE;
        return {{reinterpret_cast<uintptr_t>(data.data()), size, 0}};
    }
    std::vector<ibv_sge> entries;
    while (!rest.empty()) {
        entries.push_back(entry_of(take<mlx5_wqe_data_seg>(rest)));
        require(entries.back().length > 0, "a data segment has the length 0, which means 2 GiB");
    }
    return entries;
}

void post_receive(const ReceiveRing& ring, uint16_t index, auto verb, auto* queue) {
    std::vector<ibv_sge> entries = ring.entries_of(index);
    ibv_recv_wr request{std::bit_cast<uint64_t>(Ticket{.counter = index}), nullptr, entries.data(),
                        int(entries.size())};
    ibv_recv_wr* refused = nullptr;
    verb(queue, &request, &refused);
}

} // namespace

std::vector<ibv_sge> ReceiveRing::entries_of(uint32_t index) const {
    require(index < count, "the list of receive WQEs leads out of the ring");
    std::vector<ibv_sge> entries;
    for (std::span<const std::byte> rest(wqe(index) + header, stride - header); !rest.empty();) {
        const ibv_sge entry = entry_of(take<mlx5_wqe_data_seg>(rest));
        if (entry.lkey == MLX5_INVALID_LKEY && entry.length == 0) break;
        entries.push_back(entry);
    }
    return entries;
}

Srq::Srq(ibv_srq* simulated, const mlx5_ib_create_srq& shape, uint32_t count, uint32_t entries)
    : simulated_(simulated),
      ring_{pointer_to<std::byte>(shape.buf_addr), count, std::bit_ceil((1 + entries) * kSegmentSize),
            sizeof(mlx5_wqe_srq_next_seg), pointer_to<__be32>(shape.db_addr)} {
    simulated->srq_context = static_cast<Subject*>(this);
    engine().srqs.insert(this);
}

Srq::~Srq() { engine().srqs.erase(this); }

bool Srq::take_receives() {
    const uint16_t posted = counter_in(ring_.doorbell);
    const bool any = ring_.taken != posted;
    for (; ring_.taken != posted; ++ring_.taken) {
        post_receive(ring_, head_, ibv_post_srq_recv, simulated());
        head_ = be16toh(reinterpret_cast<mlx5_wqe_srq_next_seg*>(ring_.wqe(head_))->next_wqe_index);
    }
    return any;
}

// The receive ring comes first in the buffer.
Qp::Qp(ibv_qp* simulated, const mlx5_ib_create_qp& shape)
    : simulated_(simulated),
      receives_{pointer_to<std::byte>(shape.buf_addr), shape.rq_wqe_count, 1U << shape.rq_wqe_shift, 0,
                pointer_to<__be32>(shape.db_addr) + MLX5_RCV_DBR},
      sends_(receives_.wqe(receives_.count)),
      send_blocks_(shape.sq_wqe_count),
      send_doorbell_(pointer_to<__be32>(shape.db_addr) + MLX5_SND_DBR),
      user_index_(shape.uidx),
      scatter_room_(shape.flags & MLX5_QP_FLAG_SCATTER_CQE
                        ? queue_with<Cq>(simulated->recv_cq->cq_context).entry_size() / 2
                        : 0) {
    simulated->qp_context = static_cast<Subject*>(this);
    engine().qps.insert(this);
}

Qp& Qp::numbered(uint32_t number) { return queue_with<Qp>(sim::find_queue_pair(number)->qp_context); }

Qp::~Qp() { engine().qps.erase(this); }

void Qp::note_doorbell() {
    rung_ = counter_in(send_doorbell_);
    require(uint16_t(rung_ - completed_) <= send_blocks_, "a WQE was overwritten before its completion");
}

bool Qp::take_receives() {
    const uint16_t posted = counter_in(receives_.doorbell);
    const bool any = receives_.taken != posted;
    for (; receives_.taken != posted; ++receives_.taken)
        post_receive(receives_, receives_.taken % receives_.count, ibv_post_recv, simulated());
    return any;
}

// A WQE may wrap round the end of the ring.
std::vector<std::byte> Qp::copy_next_wqe() const {
    const size_t ring_size = size_t{send_blocks_} * MLX5_SEND_WQE_BB;
    const size_t start = size_t{taken_} * MLX5_SEND_WQE_BB % ring_size;
    const auto& control = *reinterpret_cast<const mlx5_wqe_ctrl_seg*>(sends_ + start);
    std::vector<std::byte> wqe(size_t{be32toh(control.qpn_ds) & kSegmentCountMask} * kSegmentSize);
    require(!wqe.empty(), "a WQE has no segments");
    const size_t first_part = std::min(wqe.size(), ring_size - start);
    std::memcpy(wqe.data(), sends_ + start, first_part);
    std::memcpy(wqe.data() + first_part, sends_, wqe.size() - first_part);
    return wqe;
}

bool Qp::take_sends() {
    const bool any = taken_ != rung_;
    while (taken_ != rung_) {
        const std::vector<std::byte> wqe = copy_next_wqe();
        std::span<const std::byte> rest = wqe;
        const auto control = take<mlx5_wqe_ctrl_seg>(rest);
        const uint32_t first_word = be32toh(control.opmod_idx_opcode);
        const auto blocks = uint16_t((wqe.size() + MLX5_SEND_WQE_BB - 1) / MLX5_SEND_WQE_BB);
        require(first_word >> 8 == taken_, "a WQE does not carry its own index");
        require(be32toh(control.qpn_ds) >> 8 == simulated_->qp_num, "a WQE names another queue pair");
        require(blocks <= uint16_t(rung_ - taken_), "the doorbell record points into a WQE");

        const Ticket ticket{taken_, uint16_t(taken_ + blocks), uint8_t(first_word), true};
        ibv_send_wr request{.wr_id = std::bit_cast<uint64_t>(ticket),
                            .opcode = verbs_opcode(ticket.opcode),
                            .send_flags = verbs_flags(control.fm_ce_se),
                            .imm_data = control.imm};
        if (ticket.opcode == MLX5_OPCODE_RDMA_WRITE || ticket.opcode == MLX5_OPCODE_RDMA_READ) {
            const auto remote = take<mlx5_wqe_raddr_seg>(rest);
            request.wr.rdma = {be64toh(remote.raddr), be32toh(remote.rkey)};
        }
        std::vector<ibv_sge> entries = payload_of(rest, request);
        request.sg_list = entries.data();
        request.num_sge = int(entries.size());
        ibv_send_wr* refused = nullptr;
        ibv_post_send(simulated(), &request, &refused);
        taken_ = ticket.next;
    }
    return any;
}

// The receive buffer gets nothing of such a message.
void Qp::scatter_inline(std::vector<std::byte>& message) {
    if (message.size() > scatter_room_) return;
    scattered_.push_back(message);
    std::ranges::fill(message, kNeverWritten);
}

uint8_t Qp::describe(const ibv_wc& completion, mlx5_cqe64& entry) {
    const auto ticket = std::bit_cast<Ticket>(completion.wr_id);
    entry.srqn_uidx = htobe32(user_index_);
    entry.sop_drop_qpn = htobe32(uint32_t{ticket.opcode} << 24 | completion.qp_num);
    entry.wqe_counter = htobe16(ticket.counter);
    if (ticket.is_send) completed_ = ticket.next;
    if (completion.status != IBV_WC_SUCCESS) return 0;
    entry.byte_cnt = htobe32(completion.byte_len);
    entry.imm_inval_pkey = completion.imm_data;
    if (ticket.is_send || completion.byte_len > scatter_room_) return 0;
    const bool small = completion.byte_len <= kSmallScatter;
    std::ranges::copy(scattered_.front(), reinterpret_cast<std::byte*>(small ? &entry : &entry - 1));
    scattered_.pop_front();
    return small ? MLX5_INLINE_SCATTER_32 : MLX5_INLINE_SCATTER_64;
}

} // namespace ibx::mlx5_model
