// What an initiator makes of a learned key whose transfer fails, and what either side refuses to believe.
#include <sys/mman.h>

#include "protocol/rig.h"
#include "protocol/rma.h"
#include "worker/closing.h"

namespace ibx {
namespace {

class LearnedKey : public Scripted {
protected:
    static constexpr uint64_t kKey = 7, kBase = 1000, kIova = uint64_t{1} << 62;

    static Settings impatient() {
        Settings settings = Settings::defaults();
        settings.close_timeout = std::chrono::milliseconds(5);
        return settings;
    }

    LearnedKey() : Scripted(impatient()) {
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
    void write(uint64_t flags = FI_COMPLETION) {
        const Target target{kBase + 10, bytes.size(), kKey};
        post_rma(peer, {bytes.data(), bytes.size(), nullptr},
                 {.flags = FI_RMA | FI_WRITE | flags, .context = this, .targets = {&target, 1}});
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
    // An exit logs only what it has waited for until the time was up.
    static void expect_exit_to_wait() {
        testing::internal::CaptureStderr();
        drain_at_exit();
        const std::string said = testing::internal::GetCapturedStderr();
        EXPECT_NE(said.find("exiting with RMA"), std::string::npos) << said;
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

TEST_F(LearnedKey, AnExitWaitsForCounts) {
    learn(1, wire::Key::kCountsWrites);
    link.room = 0;
    write(FI_INJECT);
    end_transfer(0);
    expect_exit_to_wait();
}

TEST_F(LearnedKey, AnExitWaitsForRemoteData) {
    link.room = 0;
    write(FI_INJECT | FI_REMOTE_CQ_DATA);
    end_transfer(0);
    expect_exit_to_wait();
}

TEST_F(LearnedKey, AnExitWaitsForAnInjectThatWasRefused) {
    link.room = 0;
    write(FI_INJECT);
    end_transfer(FI_EACCES);
    expect_exit_to_wait();
}

TEST_F(LearnedKey, AnOrderedWriteUnderNewTermsWaitsForOneUnderTheOld) {
    peers.ordering = Ordering::after_rma;
    peer.session.express_limit = 0;
    write();
    learn(2);
    write();
    EXPECT_EQ(peer.session.queued, 1U);
}

struct AnyRegistrar final : Registrar {
    Pin pin(void* start, size_t, Access, uint64_t) noexcept override { return {start}; }
    void unpin(void*) noexcept override {}
};

TEST(Lending, ASparseHeapBeyondTheAllowanceNeedsAnExplicitLimit) {
    AnyRegistrar registrar;
    RegistrationCache cache{registrar, {}, Settings::defaults()};
    const size_t size = loan_allowance().made_resident + 2 * page_size();
    const Mapping heap(size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE);
    for (const std::optional<size_t> limit : {std::optional<size_t>(), std::optional(size)}) {
        Regions regions({}, limit);
        regions.add_device(cache);
        Region& region = regions.add(heap.data(), size, FI_REMOTE_WRITE, 1);
        EXPECT_EQ(regions.lend(region, cache).has_value(), limit.has_value());
        regions.remove(region);
    }
}

// A target that has lent a region for writing and one for reading, and has a third.
class ReportedWrite : public LearnedKey {
protected:
    ReportedWrite() {
        domain.regions.add_device(cache);
        for (Region* region : {&writable, &readable}) EXPECT_TRUE(domain.regions.lend(*region, cache));
    }
    ~ReportedWrite() override {
        for (Region* region : {&writable, &readable, &unlent}) domain.regions.remove(*region);
    }

    bool is_believed(const Region& region, uint64_t length) {
        hear(wire::RmaDone{{wire::Type::rma_done, wire::kHasData}, 9, length, region.key, region.serial, 1});
        EXPECT_NE(queue.empty(), peer.is_up());
        return peer.is_up();
    }

    AnyRegistrar registrar;
    RegistrationCache cache{registrar, {}, Settings::defaults()};
    Region& writable = domain.regions.add(bytes.data(), bytes.size(), FI_REMOTE_WRITE, 1);
    Region& readable = domain.regions.add(bytes.data(), bytes.size(), FI_REMOTE_READ, 2);
    Region& unlent = domain.regions.add(bytes.data(), bytes.size(), FI_REMOTE_WRITE, 3);
};

TEST_F(ReportedWrite, MayFillALentRegion) { EXPECT_TRUE(is_believed(writable, bytes.size())); }
TEST_F(ReportedWrite, IsNoLongerThanItsRegion) { EXPECT_FALSE(is_believed(writable, bytes.size() + 1)); }
TEST_F(ReportedWrite, NeedsTheRight) { EXPECT_FALSE(is_believed(readable, 1)); }
TEST_F(ReportedWrite, NeedsALoan) { EXPECT_FALSE(is_believed(unlent, 1)); }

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
