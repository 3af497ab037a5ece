#pragma once

#include <infiniband/mlx5dv.h>

#include <memory>

// One QP's send queue: a ring of 64-byte blocks, of which each WQE takes one or more. SendQueue has counted
// the slots, so the ring never overflows.
namespace ibx::verbs::mlx5 {

// The doorbell register that the QPs of a thread domain share. Its two halves take turns. A WQE that is
// copied there whole ("BlueFlame") saves the adapter a read across the bus.
struct DoorbellRegister {
    uintptr_t next_half = 0;
    uint32_t half_size = 0;
    uint32_t longest_copy = UINT32_MAX;
};

class SendRing {
public:
    SendRing(const mlx5dv_qp& queue, uint32_t qp_num, DoorbellRegister& doorbell);

    // For DataCalls. The QP's context is its ring.
    static int post_frame(ibv_qp* qp, const std::byte* frame, size_t size, ibv_send_wr& prebuilt);
    static int post_chain(ibv_qp* qp, ibv_send_wr* first, ibv_send_wr** bad);

    uint64_t id_at(uint16_t counter) const { return ids_[counter & mask_]; }

private:
    struct alignas(MLX5_SEND_WQE_BB) Block {
        std::byte bytes[MLX5_SEND_WQE_BB];
    };

    Block& block(uint32_t counter) const { return blocks_[counter & mask_]; }
    std::byte* wrapped(std::byte* at) const { return at == end_ ? blocks_->bytes : at; }
    inline unsigned add(const ibv_send_wr& wr);
    inline unsigned add_inline_data(const ibv_send_wr& wr, std::byte* at) const;
    inline unsigned add_pointers(const ibv_send_wr& wr, std::byte* at) const;
    inline Block& add_control(uint16_t counter, uint64_t id, uint8_t opcode, unsigned segments,
                              uint8_t flags);
    inline void ring(const Block& first, unsigned blocks_to_copy);

    Block* blocks_;
    std::byte* end_;
    uint32_t mask_;
    uint16_t counter_ = 0; // of blocks
    uint64_t qp_field_;    // its number, placed as in a control segment
    __be32* record_;
    DoorbellRegister& doorbell_;
    std::unique_ptr<uint64_t[]> ids_; // of each WQE, at its first block
};

} // namespace ibx::verbs::mlx5
