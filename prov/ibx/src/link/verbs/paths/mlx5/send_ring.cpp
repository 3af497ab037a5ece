#include "link/verbs/paths/mlx5/send_ring.h"

#include <algorithm>
#include <array>
#include <cassert>
#include <cstring>
#include <span>

#include "link/verbs/paths/data_path.h"
#include "link/verbs/paths/mlx5/barriers.h"

namespace ibx::verbs::mlx5 {
namespace {

// A WQE is a list of segments: control, the remote address of a READ or a WRITE, and then the data.
constexpr unsigned kSegmentSize = 16;
constexpr unsigned kSegmentsInBlock = MLX5_SEND_WQE_BB / kSegmentSize;
constexpr size_t kInlineHeader = sizeof(mlx5_wqe_inl_data_seg);
constexpr size_t kInlineInOneBlock = MLX5_SEND_WQE_BB - kSegmentSize - kInlineHeader;
static_assert(kInlineInOneBlock <= DataCalls::kReadAhead);

constexpr unsigned inline_segments(size_t size) {
    return (kInlineHeader + size + kSegmentSize - 1) / kSegmentSize;
}
constexpr unsigned blocks_for(unsigned segments) {
    return (segments + kSegmentsInBlock - 1) / kSegmentsInBlock;
}

void put(std::byte* at, const auto& segment) { std::memcpy(at, &segment, sizeof segment); }

uint8_t wqe_opcode(ibv_wr_opcode opcode) {
    assert(opcode == IBV_WR_SEND || opcode == IBV_WR_RDMA_WRITE || opcode == IBV_WR_RDMA_READ);
    if (opcode == IBV_WR_SEND) return MLX5_OPCODE_SEND;
    return opcode == IBV_WR_RDMA_WRITE ? MLX5_OPCODE_RDMA_WRITE : MLX5_OPCODE_RDMA_READ;
}

// The register must get each byte once and in order, which memcpy does not promise.
void copy_to_register(uintptr_t to, const std::byte* block) {
    using Piece [[gnu::vector_size(kSegmentSize), gnu::may_alias]] = uint64_t;
#pragma GCC unroll 4
    for (unsigned index = 0; index < kSegmentsInBlock; ++index)
        reinterpret_cast<volatile Piece*>(to)[index] = reinterpret_cast<const Piece*>(block)[index];
}

} // namespace

SendRing::SendRing(const mlx5dv_qp& queue, uint32_t qp_num, DoorbellRegister& doorbell)
    : blocks_(static_cast<Block*>(queue.sq.buf)),
      end_(blocks_->bytes + size_t{queue.sq.wqe_cnt} * sizeof(Block)),
      mask_(queue.sq.wqe_cnt - 1),
      qp_field_(qp_num << 8),
      record_(queue.dbrec + MLX5_SND_DBR),
      doorbell_(doorbell),
      ids_(new uint64_t[queue.sq.wqe_cnt]) {
    if (doorbell.next_half == 0)
        doorbell = {reinterpret_cast<uintptr_t>(queue.bf.reg), queue.bf.size,
                    std::min(doorbell.longest_copy, queue.bf.size)};
    assert((doorbell.next_half | doorbell.half_size) ==
           (reinterpret_cast<uintptr_t>(queue.bf.reg) | queue.bf.size));
}

// A copy of fixed length is the shortest. The adapter reads no further than the frame's size.
int SendRing::post_frame(ibv_qp* qp, const std::byte* frame, size_t size, ibv_send_wr& prebuilt) {
    SendRing& self = *static_cast<SendRing*>(qp->qp_context);
    if (size > kInlineInOneBlock) [[unlikely]] {
        *prebuilt.sg_list = {reinterpret_cast<uintptr_t>(frame), uint32_t(size)};
        return post_chain(qp, &prebuilt, nullptr);
    }
    const uint16_t counter = self.counter_++;
    Block& wqe =
        self.add_control(counter, DataCalls::kFrameId, MLX5_OPCODE_SEND, 1 + inline_segments(size), 0);
    put(wqe.bytes + kSegmentSize, htobe32(size | MLX5_INLINE_SEG));
    std::memcpy(wqe.bytes + kSegmentSize + kInlineHeader, frame, kInlineInOneBlock);
    self.ring(wqe, 1);
    return 0;
}

[[gnu::noinline]] int SendRing::post_chain(ibv_qp* qp, ibv_send_wr* first, ibv_send_wr** /*bad*/) {
    SendRing& self = *static_cast<SendRing*>(qp->qp_context);
    for (const ibv_send_wr* wr = first;; wr = wr->next) {
        const Block& wqe = self.block(self.counter_);
        const unsigned blocks = self.add(*wr);
        if (wr->next) continue;
        self.ring(wqe, wr == first ? blocks : 0);
        return 0;
    }
}

// Gives the number of its blocks.
inline unsigned SendRing::add(const ibv_send_wr& wr) {
    assert((wr.send_flags & ~(IBV_SEND_INLINE | IBV_SEND_SIGNALED)) == 0);
    std::byte* const start = block(counter_).bytes;
    unsigned segments = 1;
    if (wr.opcode != IBV_WR_SEND) {
        put(start + kSegmentSize,
            mlx5_wqe_raddr_seg{htobe64(wr.wr.rdma.remote_addr), htobe32(wr.wr.rdma.rkey)});
        ++segments;
    }
    std::byte* const data = start + size_t{segments} * kSegmentSize;
    segments += wr.send_flags & IBV_SEND_INLINE ? add_inline_data(wr, data) : add_pointers(wr, data);
    add_control(counter_, wr.wr_id, wqe_opcode(wr.opcode), segments,
                wr.send_flags & IBV_SEND_SIGNALED ? MLX5_WQE_CTRL_CQ_UPDATE : 0);
    counter_ += blocks_for(segments);
    return blocks_for(segments);
}

// Each gives the number of its segments, which may wrap round the end of the ring.
inline unsigned SendRing::add_inline_data(const ibv_send_wr& wr, std::byte* at) const {
    std::byte* to = at + kInlineHeader;
    uint32_t size = 0;
    for (const ibv_sge& piece : std::span(wr.sg_list, wr.num_sge)) {
        const auto* from = reinterpret_cast<const std::byte*>(piece.addr);
        size_t left = piece.length;
        if (const auto room = size_t(end_ - to); left > room) [[unlikely]] {
            std::memcpy(to, from, room);
            from += room;
            left -= room;
            to = blocks_->bytes;
        }
        std::memcpy(to, from, left);
        to += left;
        size += piece.length;
    }
    assert(size > 0);
    put(at, htobe32(size | MLX5_INLINE_SEG));
    return inline_segments(size);
}

inline unsigned SendRing::add_pointers(const ibv_send_wr& wr, std::byte* at) const {
    for (const ibv_sge& piece : std::span(wr.sg_list, wr.num_sge)) {
        assert(piece.length > 0); // which would mean 2 GiB
        at = wrapped(at);
        put(at, mlx5_wqe_data_seg{htobe32(piece.length), htobe32(piece.lkey), htobe64(piece.addr)});
        at += kSegmentSize;
    }
    return wr.num_sge;
}

inline SendRing::Block& SendRing::add_control(uint16_t counter, uint64_t id, uint8_t opcode,
                                              unsigned segments, uint8_t flags) {
    const size_t index = counter & mask_;
    Block& wqe = blocks_[index];
    ids_[index] = id;
    const uint64_t head = (uint64_t{counter} << 40 | uint64_t{opcode} << 32 | qp_field_) + segments;
    put(wqe.bytes, std::array{htobe64(head), htobe64(uint64_t{flags} << 32)});
    return wqe;
}

// With no blocks to copy, or too many, the first 8 bytes of the last WQE are the doorbell.
[[gnu::always_inline]] inline void SendRing::ring(const Block& first, unsigned blocks_to_copy) {
    set_record(record_, counter_);
    flush_stores();
    const auto [half, half_size, longest_copy] = doorbell_;
    if (blocks_to_copy == 0 || blocks_to_copy * sizeof(Block) > longest_copy) [[unlikely]] {
        uint64_t head = 0;
        std::memcpy(&head, first.bytes, sizeof head);
        *reinterpret_cast<volatile uint64_t*>(half) = head;
    } else {
        copy_to_register(half, first.bytes);
        for (unsigned index = 1; index < blocks_to_copy; ++index)
            copy_to_register(half + index * sizeof(Block), block(&first - blocks_ + index).bytes);
    }
    flush_stores();
    doorbell_.next_half = half ^ half_size;
}

} // namespace ibx::verbs::mlx5
