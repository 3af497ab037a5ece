// What an initiator makes of a learned key whose transfer fails, and what either side refuses to believe.
#include "protocol/rig.h"
#include "protocol/rma.h"

namespace ibx {
namespace {

class LearnedKey : public Scripted {
protected:
    static constexpr uint64_t kKey = 7, kBase = 1000, kIova = uint64_t{1} << 62;

    LearnedKey() {
        link.traits.checks_keys = link.traits.learns_keys = true;
        connect();
        learn(1);
    }

    void learn(uint32_t serial, uint16_t more_bits = 0) {
        const uint16_t bits = wire::Key::kExists | wire::Key::kMayWrite | more_bits;
        hear(wire::Key{{wire::Type::key, 0, bits, peer.session.flow.acks_received},
                       kKey,
                       1,
                       kBase,
                       100,
                       kIova,
                       5,
                       serial});
    }
    void write() {
        const Target target{kBase + 10, bytes.size(), kKey};
        post_rma(peer, {bytes.data(), bytes.size(), nullptr},
                 {.flags = FI_RMA | FI_WRITE | FI_COMPLETION, .context = this, .targets = {&target, 1}});
    }
    void end_transfer(int error) {
        link.finish_transfer(error);
        progress();
    }
    Target target_of_served_write() {
        FrameReader frame(link.last_frame());
        EXPECT_EQ(frame.take<wire::Write>().header.type, wire::Type::write);
        return frame.take<Target>();
    }

    std::array<std::byte, 16> bytes{};
};

// As when a driver ignores the IOVA. Each further try would break a queue pair.
TEST_F(LearnedKey, ThatTheAdapterHasRefusedIsNotTriedAgainUntilItChanges) {
    write();
    ASSERT_NE(link.open_transfer(), nullptr);
    EXPECT_EQ(link.open_transfer()->remote[0].address, kIova + 10);
    end_transfer(FI_EACCES);
    EXPECT_EQ(target_of_served_write().address, kBase + 10);
    learn(1);
    write();
    EXPECT_EQ(link.open_transfer(), nullptr);
    learn(2);
    write();
    EXPECT_NE(link.open_transfer(), nullptr);
}

TEST_F(LearnedKey, TheRestOfAWriteIsServedUnderTheApplicationsKey) {
    write();
    auto& transfer = const_cast<Transfer&>(*link.open_transfer());
    for (Fragment* side : {transfer.local, transfer.remote}) select_range({side, 1}, 12, 4, side);
    end_transfer(FI_EOPNOTSUPP);
    const Target rest = target_of_served_write();
    EXPECT_EQ(std::tuple(rest.address, rest.length, rest.key), std::tuple(kBase + 22, 4U, kKey));
}

TEST_F(LearnedKey, ASmallWriteInDoubtIsNotRepeated) {
    write();
    end_transfer(FI_ECONNABORTED);
    EXPECT_EQ(queue.take_error().code, FI_ECONNABORTED);
}

TEST_F(LearnedKey, CountsAddUpWhileThereIsNoRoomAndHoldNothingUp) {
    learn(1, wire::Key::kCountsWrites);
    link.room = 0;
    for (int count = 0; count < 3; ++count) {
        write();
        end_transfer(0);
        EXPECT_EQ(completion().op_context, this);
    }
    link.room = 1;
    link.deliver(LinkEvent::Kind::writable);
    progress();
    EXPECT_EQ(last_said<wire::RmaDone>().count, 3U);
}

TEST_F(LearnedKey, AReportToASideThatHasLentNothingIsAViolation) {
    hear(wire::RmaDone{.header = {wire::Type::rma_done, wire::kHasData}, .count = 1});
    EXPECT_FALSE(peer.is_up());
    EXPECT_TRUE(queue.empty());
}

TEST_F(LearnedKey, AShortAnswerIsAViolation) {
    hear(wire::Header{wire::Type::key}, kKey);
    EXPECT_FALSE(peer.is_up());
}

} // namespace
} // namespace ibx
