#pragma once

#include <infiniband/mlx5dv.h>

#include <cassert>
#include <memory>

#include "link/verbs/paths/mlx5/barriers.h"

// The SRQ. Its WQEs complete in any order, so they form a list. The adapter follows it from one posted WQE to
// the next, and the unposted ones continue it. The last of all is never posted, as it has no successor yet.
namespace ibx::verbs::mlx5 {

class ReceiveRing {
public:
    static constexpr uint32_t kLongestScatter = 64;

    struct Wqe {
        mlx5_wqe_srq_next_seg link;
        mlx5_wqe_data_seg buffer;
    };

    ReceiveRing() = default;
    explicit ReceiveRing(const mlx5dv_srq& queue)
        : wqes_(static_cast<Wqe*>(queue.buf)),
          record_(queue.dbrec),
          ids_(new uint64_t[queue.tail + 1]),
          head_(queue.head),
          tail_(queue.tail) {}

    // For DataCalls. The SRQ's context is its ring.
    static int post(ibv_srq* srq, ibv_recv_wr* wr, ibv_recv_wr** /*bad*/) {
        ReceiveRing& ring = *static_cast<ReceiveRing*>(srq->srq_context);
        uint32_t head = ring.head_;
        uint16_t posted = ring.posted_;
        for (; wr; wr = wr->next, ++posted) {
            const ibv_sge& sge = *wr->sg_list;
            assert(head != ring.tail_ && wr->num_sge == 1 && sge.length >= kLongestScatter);
            ring.ids_[head] = wr->wr_id;
            Wqe& wqe = ring.wqes_[head];
            wqe.buffer = {htobe32(sge.length), htobe32(sge.lkey), htobe64(sge.addr)};
            head = be16toh(wqe.link.next_wqe_index);
        }
        ring.head_ = head;
        ring.posted_ = posted;
        set_record(ring.record_, posted);
        return 0;
    }

    // Puts a WQE that has completed at the end of the list, and gives its wr_id.
    uint64_t take_back(uint16_t index) {
        wqes_[tail_].link.next_wqe_index = htobe16(index);
        tail_ = index;
        return ids_[index];
    }
    void* buffer_of(uint16_t index) const {
        return reinterpret_cast<void*>(be64toh(wqes_[index].buffer.addr));
    }

private:
    Wqe* wqes_ = nullptr;
    __be32* record_ = nullptr;
    std::unique_ptr<uint64_t[]> ids_;
    uint32_t head_ = 0; // the first that is not posted
    uint32_t tail_ = 0;
    uint16_t posted_ = 0;
};

} // namespace ibx::verbs::mlx5
