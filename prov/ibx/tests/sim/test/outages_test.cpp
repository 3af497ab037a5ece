// What a resume depends on: PSNs, requests that land in part or late, rates, and paths that go and return.
#include <algorithm>
#include <set>
#include <utility>

#include "sim/test/rig.h"

namespace ibx::sim {
namespace {

using namespace std::chrono_literals;

constexpr uint32_t kPsnMask = 0xffffff;
constexpr uint32_t kPacket = 4096;
constexpr uint64_t kSeeds = 100;

class SimOutages : public Rig {
protected:
    void connect_stepped(uint64_t seed) {
        start_over();
        start({.personality = Personality::infiniband, .stepped = true, .seed = seed});
        connect();
        first_psn_ = server.query().rq_psn;
    }

    void write(uint32_t size) {
        std::ranges::fill(client.memory, 'x');
        auto entry = client.bytes(0, size);
        ASSERT_EQ(client.post(rdma(IBV_WR_RDMA_WRITE, entry)), 0);
    }

    uint32_t packets_taken() const { return (server.query().rq_psn - first_psn_) & kPsnMask; }
    size_t bytes_landed() const { return std::ranges::count(server.memory, 'x'); }

    uint32_t first_psn_ = 0;
};

TEST_F(SimOutages, BothSidesStartAtTheSamePsnWhichIsOftenAboutToWrap) {
    size_t about_to_wrap = 0;
    for (uint64_t seed = 0; seed < kSeeds; ++seed) {
        connect_stepped(seed);
        ibv_qp_attr attributes{.qp_state = IBV_QPS_RTS};
        int mask = 0;
        ASSERT_EQ(rdma_init_qp_attr(client.id, &attributes, &mask), 0);
        EXPECT_EQ(attributes.sq_psn, first_psn_);
        EXPECT_EQ(attributes.rq_psn, server.query().sq_psn);
        about_to_wrap += first_psn_ > kPsnMask - 1000;
    }
    EXPECT_GT(about_to_wrap, kSeeds / 4);
}

TEST_F(SimOutages, EachPacketTakesAPsnUnlessItIsRefused) {
    connect_stepped(1);
    set_stepped(false);
    server.receive(server.bytes(0, 2 * kPacket));
    auto entry = client.bytes(0, kPacket + 1);
    client.post(send(entry));
    client.post(rdma(IBV_WR_RDMA_READ, entry));
    write(0);
    EXPECT_EQ(packets_taken(), 5U);
    client.post(rdma(IBV_WR_RDMA_READ, entry, server.memory.size()));
    EXPECT_EQ(server.query().qp_state, IBV_QPS_ERR);
    EXPECT_EQ(packets_taken(), 5U);
}

TEST_F(SimOutages, SomeAdaptersDoNotTellThePsn) {
    for (const Config& config : {Config{.personality = Personality::infiniband, .reports_psn = false},
                                 Config{.personality = Personality::iwarp}}) {
        start_over();
        start(config);
        connect();
        first_psn_ = config.reports_psn ? 0 : server.query().rq_psn;
        write(8);
        EXPECT_EQ(packets_taken(), 0U);
    }
}

TEST_F(SimOutages, ACutLeavesAnyPartOfAWriteLandedAndThePsnSaysWhich) {
    std::set<uint32_t> landed_in_a_failure;
    for (uint64_t seed = 0; seed < kSeeds; ++seed) {
        connect_stepped(seed);
        write(3 * kPacket);
        for (uint64_t steps = seed % 5; steps > 0; --steps) step();
        set_cable(1, false);
        settle();
        EXPECT_EQ(bytes_landed(), packets_taken() * kPacket);
        if (client.outcome() != IBV_WC_SUCCESS) landed_in_a_failure.insert(packets_taken());
    }
    EXPECT_EQ(landed_in_a_failure, (std::set<uint32_t>{0, 1, 2, 3}));
}

TEST_F(SimOutages, PacketsLandLateUnlessTheResponderHasStoppedOrTheCableIsCut) {
    size_t late[3] = {};
    for (uint64_t seed = 0; seed < kSeeds; ++seed) {
        connect_stepped(seed);
        write(3 * kPacket);
        step();
        fail_queue_pair(client.id->qp->qp_num);
        EXPECT_EQ(client.outcome(), IBV_WC_WR_FLUSH_ERR);
        std::ranges::fill(client.memory, '.');
        if (seed % 3 == 1) fail_queue_pair(server.id->qp->qp_num);
        if (seed % 3 == 2) set_cable(0, false);
        set_cable(0, true);
        pass_time(1s);
        settle();
        EXPECT_EQ(bytes_landed(), packets_taken() * kPacket);
        late[seed % 3] += bytes_landed();
    }
    EXPECT_GT(late[0], 0U);
    EXPECT_EQ(late[1] + late[2], 0U);
}

TEST_F(SimOutages, SegmentsDoNotReachEachOther) {
    start({.ports = {{.segment = 1}}});
    auto source = address(ipv4_address(0), 0);
    auto destination = address(ipv4_address(1), kListenPort);
    rdma_create_id(client.events, &client.id, nullptr, RDMA_PS_TCP);
    rdma_resolve_addr(client.id, as_sockaddr(source), as_sockaddr(destination), 1);
    EXPECT_EQ(client.next_event().type, RDMA_CM_EVENT_ADDR_ERROR);
}

TEST_F(SimOutages, TheSlowerPortSetsTheRateOfEachDirection) {
    start({.personality = Personality::infiniband, .ports = {{}, {.gigabits = 10}}, .limit_rates = true});
    connect();
    auto entry = client.bytes(0, 10'000);
    for (const auto opcode : {IBV_WR_RDMA_READ, IBV_WR_RDMA_WRITE, IBV_WR_RDMA_WRITE})
        client.post(rdma(opcode, entry));
    EXPECT_EQ(time_to_next_timer(), 8us);
    pass_time(15us);
    EXPECT_EQ(client.poll().size(), 2U);
    pass_time(1us);
    EXPECT_EQ(client.poll().size(), 1U);
    EXPECT_EQ(bytes_through(0), 30'000U);
}

TEST_F(SimOutages, ARestoredAdapterServesOnlyNewObjectsAndAWildcardListener) {
    start();
    connect();
    remove_adapter(1);
    restore_adapter(1);
    ibv_qp_attr attributes{};
    ibv_qp_init_attr initial{};
    EXPECT_NE(ibv_query_qp(server.id->qp, &attributes, IBV_QP_RQ_PSN, &initial), 0);
    EXPECT_EQ(ibv_alloc_pd(server.domain->context), nullptr);
    EXPECT_EQ(server.next_event().type, RDMA_CM_EVENT_DEVICE_REMOVAL);
    write(8);
    EXPECT_EQ(client.outcome(), IBV_WC_RETRY_EXC_ERR);

    rdma_destroy_qp(client.id);
    rdma_destroy_id(client.id);
    resolve();
    rdma_connect(client.id, &client.parameters);
    Side renewed;
    rdma_cm_id* requested = server.next_event().id;
    renewed.open(requested->verbs);
    renewed.id = requested;
    renewed.create_queue_pair();
    ASSERT_EQ(rdma_accept(requested, &renewed.parameters), 0);
    ASSERT_EQ(client.next_event().type, RDMA_CM_EVENT_ESTABLISHED);
    renewed.receive(renewed.bytes(0, 8));
    auto entry = client.bytes(0, 8);
    client.post(send(entry));
    EXPECT_EQ(client.outcome(), IBV_WC_SUCCESS);
    write(8);
    EXPECT_EQ(client.outcome(), IBV_WC_REM_ACCESS_ERR);
    renewed.close();
}

TEST_F(SimOutages, AFailedCompletionQueueLosesItsEntriesAndANewOneWorks) {
    start();
    connect();
    write(8);
    fail_completion_queues(0);
    EXPECT_TRUE(client.poll().empty());

    for (Side* side : {&client, &server}) rdma_destroy_qp(side->id);
    for (rdma_cm_id* id : {client.id, server.id, listener}) rdma_destroy_id(id);
    ibv_destroy_cq(client.queue);
    client.queue = ibv_create_cq(client.domain->context, kSlots, nullptr, nullptr, 0);
    connect();
    write(8);
    EXPECT_EQ(client.outcome(), IBV_WC_SUCCESS);
}

TEST_F(SimOutages, ResolvingOverACutCableTakesItsTimeoutOrComesFromACache) {
    std::set<bool> cached;
    for (uint64_t seed = 0; seed < 10; ++seed) {
        start_over();
        start({.seed = seed, .retry_stretch = 1});
        set_cable(1, false);
        auto source = address(ipv4_address(0), 0);
        auto destination = address(ipv4_address(1), kListenPort);
        rdma_create_id(client.events, &client.id, nullptr, RDMA_PS_TCP);
        rdma_resolve_addr(client.id, as_sockaddr(source), as_sockaddr(destination), 2000);
        pass_time(1999ms);
        const bool early = readable(client.events->fd);
        pass_time(1ms);
        EXPECT_EQ(client.next_event().type, early ? RDMA_CM_EVENT_ADDR_RESOLVED : RDMA_CM_EVENT_ADDR_ERROR);
        cached.insert(early);
    }
    EXPECT_EQ(cached.size(), 2U);
}

TEST_F(SimOutages, ALostRequestOrReplyIsSentAgain) {
    start({.personality = Personality::infiniband, .retry_stretch = 1});
    listen();
    resolve();
    const auto lose_for_five_seconds = [](const Side& receiver) {
        pass_time(5s);
        set_cable(1, true);
        pass_time(2999ms);
        EXPECT_FALSE(readable(receiver.events->fd));
        pass_time(1ms);
    };
    set_cable(1, false);
    rdma_connect(client.id, &client.parameters);
    lose_for_five_seconds(server);
    set_cable(1, false);
    accept(server.next_event().id);
    lose_for_five_seconds(client);
    EXPECT_EQ(client.next_event().type, RDMA_CM_EVENT_ESTABLISHED);
}

TEST_F(SimOutages, ARequestThatIsNeverHeardTimesOutAfterAMinute) {
    start({.retry_stretch = 1});
    resolve();
    set_cable(1, false);
    rdma_connect(client.id, &client.parameters);
    pass_time(59s);
    EXPECT_FALSE(readable(client.events->fd));
    pass_time(1s);
    EXPECT_EQ(client.next_event().type, RDMA_CM_EVENT_UNREACHABLE);
}

} // namespace
} // namespace ibx::sim
