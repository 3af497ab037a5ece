#include "mlx5/loop.h"

#include <fcntl.h>

#include "link/verbs/paths/mlx5/direct_path.h"
#include "link/verbs/ports.h"

namespace ibx::verbs::test {

void settle() {
    const timespec no_time{};
    nanosleep(&no_time, nullptr);
}

Bed::Bed()
    : adapter(find_ports(Settings::defaults()).at(0), Settings::defaults()),
      memory(size_t{2} * kBuffers * kBufferSize),
      region(ibv_reg_mr(adapter.pd(), memory.data(), memory.size(),
                        IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE)) {}

ibv_sge Bed::piece(size_t offset, size_t size) const {
    return {reinterpret_cast<uintptr_t>(&memory[offset]), uint32_t(size), region->lkey};
}

Loop::Loop(Bed& bed, Way way)
    : bed_(bed),
      path_(way == Way::direct ? mlx5::open_direct_path(bed.adapter, false)
                               : std::make_shared<DataPath>(bed.adapter)),
      channel_(ibv_create_comp_channel(bed.adapter.context()), ibv_destroy_comp_channel),
      cq_(path_->create_cq(kCqEntries, channel_)),
      way_(way) {
    fcntl(channel_->fd, F_SETFL, O_NONBLOCK);
    ibv_qp_init_attr wanted = Adapter::qp_init_attr(path_->probe_limits(cq()), cq());
    srq_ = path_->create_srq(Bed::kBuffers, cq_);
    wanted.srq = srq_.get();
    wanted.cap.max_recv_wr = 0;
    qp_ = path_->create_qp(wanted, srq_);
    calls_ = path_->calls();
    if (way == Way::plain) {
        calls_.post_chain = ibv_post_send;
        calls_.poll = calls_.poll_one = ibv_poll_cq;
    }
    mlx5dv_obj queues{.qp = {qp(), &sends}, .cq = {cq(), &completions}, .srq = {srq_.get(), &receives}};
    EXPECT_EQ(mlx5dv_init_obj(&queues, MLX5DV_OBJ_QP | MLX5DV_OBJ_CQ | MLX5DV_OBJ_SRQ), 0);
    for (unsigned buffer = 0; buffer < Bed::kBuffers; ++buffer) post_receive(buffer);
}

void Loop::connect_to(const Loop& peer) {
    const std::pair<ibv_qp_state, int> steps[] = {
        {IBV_QPS_INIT, IBV_QP_ACCESS_FLAGS | IBV_QP_PKEY_INDEX | IBV_QP_PORT},
        {IBV_QPS_RTR, IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                          IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER},
        {IBV_QPS_RTS,
         IBV_QP_SQ_PSN | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_TIMEOUT}};
    for (const auto& [state, mask] : steps) {
        ibv_qp_attr attributes{.qp_state = state,
                               .path_mtu = IBV_MTU_4096,
                               .dest_qp_num = peer.qp_->qp_num,
                               .qp_access_flags = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE,
                               .ah_attr = {.dlid = 1, .port_num = 1},
                               .max_rd_atomic = 16,
                               .max_dest_rd_atomic = 16,
                               .port_num = 1};
        ASSERT_EQ(ibv_modify_qp(qp(), &attributes, mask | IBV_QP_STATE), 0);
    }
}

void Loop::post_frame(Bytes frame) {
    ibv_sge sge{reinterpret_cast<uintptr_t>(frame.data()), uint32_t(frame.size())};
    ibv_send_wr wr{.wr_id = DataCalls::kFrameId,
                   .sg_list = &sge,
                   .num_sge = 1,
                   .opcode = IBV_WR_SEND,
                   .send_flags = IBV_SEND_INLINE};
    if (way_ == Way::plain) return post_chain(wr);
    sge = {};
    ASSERT_EQ(calls_.post_frame(qp(), frame.data(), frame.size(), wr), 0);
}

void Loop::post_chain(ibv_send_wr& first) {
    ibv_send_wr* refused = nullptr;
    ASSERT_EQ(calls_.post_chain(qp(), &first, &refused), 0);
}

void Loop::post_receive(uint64_t buffer) {
    ibv_sge sge = bed_.piece(buffer * Bed::kBufferSize, Bed::kBufferSize);
    ibv_recv_wr wr{.wr_id = buffer << 1, .sg_list = &sge, .num_sge = 1};
    ibv_recv_wr* refused = nullptr;
    ASSERT_EQ(calls_.post_shared(srq_.get(), &wr, &refused), 0);
}

std::vector<ibv_wc> Loop::take_completions() {
    constexpr int kBatch = 3;
    settle();
    std::vector<ibv_wc> taken;
    for (ibv_wc batch[kBatch]{};;) {
        const int count = ++polls_ % 2 ? calls_.poll_one(cq(), 1, batch) : calls_.poll(cq(), kBatch, batch);
        EXPECT_GE(count, 0);
        if (count <= 0) return taken;
        taken.insert(taken.end(), batch, batch + count);
    }
}

void Loop::swap_arrivals() const {
    settle();
    const uint32_t oldest = be32toh(*completions.dbrec);
    const size_t size = completions.cqe_size;
    if ((oldest + 1) % completions.cqe_cnt == 0) return; // their owner bits would differ
    uint8_t* const first = static_cast<uint8_t*>(completions.buf) + oldest % completions.cqe_cnt * size;
    const auto is_new_receive = [&](uint8_t last_byte) {
        return last_byte >> 4 == MLX5_CQE_RESP_SEND &&
               (last_byte & MLX5_CQE_OWNER_MASK) == oldest / completions.cqe_cnt % 2;
    };
    if (is_new_receive(first[size - 1]) && is_new_receive(first[2 * size - 1]))
        std::swap_ranges(first, first + size, first + size);
}

bool Loop::woke() {
    ibv_cq* woken = nullptr;
    void* context = nullptr;
    if (ibv_get_cq_event(channel_.get(), &woken, &context) != 0) return false;
    EXPECT_EQ(woken, cq());
    ibv_ack_cq_events(woken, 1);
    ++events_;
    return true;
}

void Loop::arm() { EXPECT_TRUE(path_->arm(cq(), std::exchange(events_, 0))); }

} // namespace ibx::verbs::test
