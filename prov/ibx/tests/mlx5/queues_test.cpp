// What each data path does with the model's queues, and so what the model does.
#include <fcntl.h>
#include <rdma/rdma_user_cm.h>
#include <unistd.h>

#include <array>

#include "mlx5/loop.h"
#include "sim/control.h"

namespace ibx::verbs::test {
namespace {

class Queues : public testing::TestWithParam<Way> {
protected:
    Queues() {
        frame.fill(std::byte{'f'});
        sender.connect_to(loop);
        loop.connect_to(sender);
    }

    void send(size_t size) { sender.post_frame(std::span(frame).first(size)); }
    void consume() {
        for (const ibv_wc& completion : loop.take_completions()) loop.post_receive(completion.wr_id >> 1);
    }
    bool holds_frame(uint64_t buffer, size_t size) {
        return std::memcmp(bed.buffer(buffer), frame.data(), size) == 0;
    }

    Bed bed;
    Loop sender{bed, GetParam()};
    Loop loop{bed, GetParam()};
    std::array<std::byte, kMostInlineBytes> frame{};
};

TEST_P(Queues, ASendQueuePins16KiB) { EXPECT_EQ(loop.sends.sq.wqe_cnt * loop.sends.sq.stride, 16U << 10); }

TEST_P(Queues, TheModelRefusesDatagrams) {
    ibv_qp_init_attr attributes{
        .send_cq = loop.cq(), .recv_cq = loop.cq(), .cap = {1, 1, 1, 1}, .qp_type = IBV_QPT_UD};
    EXPECT_EQ(ibv_create_qp(bed.adapter.pd(), &attributes), nullptr);
    EXPECT_EQ(errno, EOPNOTSUPP);
}

// The link's header, a tagged message's, its CQ data and 8 bytes make 40.
TEST_P(Queues, AShortFrameArrivesInItsCqe) {
    const size_t room = GetParam() == Way::direct ? 64 : 32;
    uint64_t buffer = 0;
    for (const size_t size : {1, 32, 33, 40, 64, 65}) {
        SCOPED_TRACE(size);
        send(size);
        settle();
        EXPECT_EQ(holds_frame(buffer, size), size > room);
        const std::vector<ibv_wc> completions = loop.take_completions();
        ASSERT_EQ(completions.size(), 1U);
        EXPECT_EQ(completions[0].byte_len, size);
        EXPECT_TRUE(holds_frame(buffer++, size));
    }
}

TEST_P(Queues, OnlyAnArmedCqWakesAndOnlyOnce) {
    const auto* doorbell =
        static_cast<const __be64*>(loop.completions.cq_uar) + MLX5_CQ_DOORBELL / sizeof(__be64);
    for (uint64_t round = 0; round < 9; ++round) {
        loop.arm();
        // The model does not read the register: the events so far, the entries consumed, and the CQ's number.
        EXPECT_EQ(be64toh(*doorbell), round % 4 << 60 | 2 * round << 32 | loop.completions.cqn);
        EXPECT_FALSE(loop.woke());
        send(8);
        EXPECT_TRUE(loop.woke());
        send(8);
        EXPECT_FALSE(loop.woke());
        consume();
    }
}

TEST_P(Queues, AnArmingWithAnUnreadWakeUpIsLost) {
    loop.arm();
    send(8);
    consume();
    loop.arm();
    EXPECT_TRUE(loop.woke());
    send(8);
    EXPECT_FALSE(loop.woke());
}

TEST_P(Queues, AnEntryThatWasNotPolledWakesAtTheArming) {
    send(8);
    settle();
    loop.arm();
    EXPECT_TRUE(loop.woke());
}

TEST_P(Queues, AWrongKeyFailsItsRequestAndFlushesTheRest) {
    ibv_sge source = bed.piece(0, 8);
    ibv_send_wr write{.wr_id = 7,
                      .sg_list = &source,
                      .num_sge = 1,
                      .opcode = IBV_WR_RDMA_WRITE,
                      .wr = {.rdma = {source.addr, bed.region->rkey + 1}}};
    sender.post_chain(write);
    sender.post_frame(frame);
    const std::vector<ibv_wc> completions = sender.take_completions();
    ASSERT_EQ(completions.size(), 2U);
    EXPECT_EQ(std::pair(completions[0].wr_id, completions[0].status), std::pair(7UL, IBV_WC_REM_ACCESS_ERR));
    EXPECT_EQ(std::pair(completions[1].wr_id, completions[1].status),
              std::pair(DataCalls::kFrameId, IBV_WC_WR_FLUSH_ERR));
    EXPECT_EQ(completions[0].qp_num, sender.qp()->qp_num);
}

TEST_P(Queues, AMessageThatIsTooLongGivesItsBufferBack) {
    sim::inject_frame(loop.qp()->qp_num, std::vector<std::byte>(Bed::kBufferSize + 1));
    const std::vector<ibv_wc> completions = loop.take_completions();
    ASSERT_EQ(completions.size(), 1U);
    EXPECT_EQ(std::pair(completions[0].wr_id, completions[0].status), std::pair(0UL, IBV_WC_LOC_LEN_ERR));
    loop.post_receive(0);
}

std::string name_of(const testing::TestParamInfo<Way>& test) {
    return std::array{"Plain", "Extended", "Direct"}[int(test.param)];
}
INSTANTIATE_TEST_SUITE_P(, Queues, testing::Values(Way::plain, Way::extended, Way::direct), name_of);

// Sends a signalled frame to the loop itself.
void send_signalled(Bed& bed, Loop& loop) {
    ibv_sge source = bed.piece(0, 8);
    ibv_send_wr send{.wr_id = 7,
                     .sg_list = &source,
                     .num_sge = 1,
                     .opcode = IBV_WR_SEND,
                     .send_flags = IBV_SEND_INLINE | IBV_SEND_SIGNALED};
    loop.post_chain(send);
}

TEST(DirectPath, KeepsItsRecordsRightPast16Bits) {
    constexpr uint32_t kBurst = 30;
    Bed bed;
    Loop loop(bed, Way::direct);
    loop.connect_to(loop);
    for (uint32_t sent = kBurst; sent < 66'000; sent += kBurst) {
        for (uint32_t count = 1; count < kBurst; ++count) loop.post_frame({bed.buffer(Bed::kBuffers), 8});
        send_signalled(bed, loop);
        for (const ibv_wc& completion : loop.take_completions()) {
            if (completion.wr_id % 2 == 0) loop.post_receive(completion.wr_id >> 1);
        }
        ASSERT_EQ(be32toh(*loop.receives.dbrec), uint16_t(Bed::kBuffers + sent));
        ASSERT_EQ(be32toh(*loop.completions.dbrec), sent + sent / kBurst);
    }
}

TEST(DirectPath, LinksSharedWqesInTheOrderInWhichTheyComplete) {
    Bed bed;
    Loop loop(bed, Way::direct);
    loop.connect_to(loop);
    for (int count = 0; count < 2; ++count) loop.post_frame({bed.buffer(Bed::kBuffers), 8});
    loop.swap_arrivals();
    ASSERT_EQ(loop.take_completions().size(), 2U);
    EXPECT_EQ(be16toh(loop.receive_wqe(loop.receives.tail).next_wqe_index), 1);
    EXPECT_EQ(be16toh(loop.receive_wqe(1).next_wqe_index), 0);
}

TEST(DirectPath, ReadsTheEntriesOfADestroyedQp) {
    Bed bed;
    Loop loop(bed, Way::direct);
    loop.connect_to(loop);
    send_signalled(bed, loop);
    loop.destroy_qp();
    const std::vector<ibv_wc> completions = loop.take_completions();
    ASSERT_EQ(completions.size(), 2U);
    EXPECT_EQ(completions[0].wr_id, 0U);
    EXPECT_EQ(completions[1].wr_id, DataCalls::kFrameId);
}

// The model's driver has all the extended verbs, so it can stand for another that has them.
TEST(OtherDrivers, GetThePlainVerbs) {
    setenv("IBX_SIM_VENDOR", "0x14e4", 1);
    Bed bed;
    unsetenv("IBX_SIM_VENDOR");
    const auto path = std::make_shared<DataPath>(bed.adapter);
    const std::shared_ptr<ibv_cq> cq = path->create_cq(Loop::kCqEntries, nullptr);
    const std::shared_ptr<ibv_qp> qp =
        path->create_qp(Adapter::qp_init_attr(path->probe_limits(cq.get()), cq.get()), cq);
    EXPECT_EQ(path->posting(), DataPath::Posting::plain);
    EXPECT_EQ(path->calls().post_chain, bed.adapter.context()->ops.post_send);
    EXPECT_EQ(path->calls().poll, bed.adapter.context()->ops.poll_cq);
    EXPECT_EQ(qp->pd, bed.adapter.pd());
}

// librdmacm asks about an id as it hands over its event, when a reaper thread may just have destroyed it.
TEST(Model, RefusesACommandForAnIdThatIsGone) {
    const UniqueFd channel(open("/dev/infiniband/rdma_cm", O_RDWR));
    const struct {
        rdma_ucm_cmd_hdr header{.cmd = RDMA_USER_CM_CMD_QUERY_ROUTE};
        rdma_ucm_query query{.id = 1};
    } command;
    EXPECT_EQ(write(channel.get(), &command, sizeof command), -1);
    EXPECT_EQ(errno, ENOENT);
}

// Private receives make the link grow its CQ.
TEST(ExtendedCq, KeepsItsEntriesWhenItGrows) {
    Bed bed;
    Loop loop(bed, Way::extended);
    loop.connect_to(loop);
    const std::array<std::byte, kMostInlineBytes> frame{};
    for (size_t size = 1; size <= 20; ++size) {
        loop.post_frame(std::span(frame).first(size));
        if (size != 10) continue;
        ASSERT_EQ(ibv_resize_cq(loop.cq(), 2 * Loop::kCqEntries + 1), 0);
    }
    size_t size = 0;
    for (const ibv_wc& completion : loop.take_completions()) EXPECT_EQ(completion.byte_len, ++size);
    EXPECT_EQ(size, 20U);
}

} // namespace
} // namespace ibx::verbs::test
