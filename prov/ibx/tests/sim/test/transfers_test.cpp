#include <sys/mman.h>

#include <cstring>

#include "sim/test/rig.h"

namespace ibx::sim {
namespace {

using SimTransfers = Rig;
using Events = std::vector<ibv_event_type>;

TEST_F(SimTransfers, OnlyPollingFreesSendSlots) {
    start();
    connect();
    auto entry = client.bytes(0, 8);
    auto unsignalled = rdma(IBV_WR_RDMA_WRITE, entry);
    unsignalled.send_flags = 0;
    for (int i = 1; i < kSlots; ++i) ASSERT_EQ(client.post(unsignalled), 0);
    EXPECT_EQ(client.post(unsignalled), ENOMEM);
    EXPECT_EQ(client.post(rdma(IBV_WR_RDMA_WRITE, entry)), 0);
    EXPECT_EQ(client.post(rdma(IBV_WR_RDMA_WRITE, entry)), ENOMEM);
    EXPECT_EQ(broken_rules(), "send-slots send-slots");
    EXPECT_EQ(client.outcome(), IBV_WC_SUCCESS);
    EXPECT_EQ(queue_pairs()[0].send_slots_used, 0U);
    EXPECT_EQ(counters().work_requests, 4U);
    EXPECT_EQ(counters().signalled, 1U);
}

TEST_F(SimTransfers, EndlessRetryWaitsForASharedReceiveAndTheLimitFiresOnce) {
    start();
    ibv_srq_init_attr attributes{nullptr, {4, 1, 2}};
    server.shared = ibv_create_srq(server.domain, &attributes);
    ASSERT_EQ(ibv_modify_srq(server.shared, &attributes.attr, IBV_SRQ_LIMIT), 0);
    connect();
    auto entry = client.bytes(0, 8);
    for (int i = 0; i < 2; ++i) {
        client.post(send(entry));
        EXPECT_TRUE(client.poll().empty());
        server.receive(server.bytes(0, 8));
        EXPECT_EQ(client.outcome(), IBV_WC_SUCCESS);
    }
    EXPECT_EQ(counters().slow_rnr_waits, 2U);
    EXPECT_EQ(server.async_events(), Events{IBV_EVENT_SRQ_LIMIT_REACHED});
}

TEST_F(SimTransfers, TheReceiversRetryCountGovernsTheSender) {
    start();
    server.parameters.rnr_retry_count = 3;
    connect();
    auto entry = client.bytes(0, 8);
    client.post(send(entry));
    EXPECT_EQ(client.outcome(), IBV_WC_RNR_RETRY_EXC_ERR);
    EXPECT_EQ(broken_rules(), "no-receive");
}

TEST_F(SimTransfers, OnIwarpAMissingReceiveEndsTheConnectionAfterTheSendSucceeds) {
    start_iwarp();
    connect();
    auto entry = client.bytes(0, 8);
    client.post(send(entry));
    EXPECT_EQ(client.outcome(), IBV_WC_SUCCESS);
    EXPECT_EQ(server.next_event().type, RDMA_CM_EVENT_DISCONNECTED);
    EXPECT_EQ(broken_rules(), "no-receive");
}

TEST_F(SimTransfers, FlushedReceivesHaveNoOpcodeAndCanOverrunTheQueue) {
    start();
    connect();
    for (int i = 0; i <= client.queue->cqe; ++i) client.receive(client.bytes(0, 8));
    fail_queue_pair(client.id->qp->qp_num);
    EXPECT_FALSE(client.poll().at(0).opcode & IBV_WC_RECV);
    EXPECT_EQ(client.async_events(), (Events{IBV_EVENT_QP_FATAL, IBV_EVENT_CQ_ERR}));
    EXPECT_EQ(broken_rules(), "cq-overrun");
}

TEST_F(SimTransfers, AWriteOutOfBoundsChangesNothingAndFlushesUnsignalledWork) {
    start();
    connect();
    client.memory.replace(0, 2, "ab");
    auto entry = client.bytes(0, 2);
    auto chain = rdma(IBV_WR_RDMA_WRITE, entry, server.memory.size() - 1);
    auto next = send(entry, 0);
    chain.next = &next;
    client.post(chain);
    const auto completions = client.poll();
    ASSERT_EQ(completions.size(), 2U);
    EXPECT_EQ(completions[0].status, IBV_WC_REM_ACCESS_ERR);
    EXPECT_EQ(completions[1].status, IBV_WC_WR_FLUSH_ERR);
    EXPECT_EQ(server.memory.back(), '.');
    EXPECT_EQ(server.async_events(), Events{IBV_EVENT_QP_ACCESS_ERR});
}

TEST_F(SimTransfers, AnEarlierReadIsAnsweredBeforeAWriteIsRefused) {
    start();
    connect();
    auto entry = client.bytes(0, 8);
    auto read = rdma(IBV_WR_RDMA_READ, entry);
    auto write = rdma(IBV_WR_RDMA_WRITE, entry, server.memory.size());
    read.next = &write;
    client.post(read);
    const auto completions = client.poll();
    EXPECT_EQ(completions.at(0).status, IBV_WC_SUCCESS);
    EXPECT_EQ(completions.at(1).status, IBV_WC_REM_ACCESS_ERR);
}

TEST_F(SimTransfers, AReadNeedsTheRemoteRight) {
    start();
    connect();
    auto entry = client.bytes(0, 8);
    auto read = rdma(IBV_WR_RDMA_READ, entry);
    read.wr.rdma.rkey = server.enroll(server.memory.data(), 8, IBV_ACCESS_LOCAL_WRITE)->rkey;
    client.post(read);
    EXPECT_EQ(client.outcome(), IBV_WC_REM_ACCESS_ERR);
}

TEST_F(SimTransfers, OnIwarpARefusedReadIsOnlyFlushed) {
    start_iwarp();
    connect();
    auto entry = client.bytes(0, 8);
    client.post(rdma(IBV_WR_RDMA_READ, entry, server.memory.size()));
    EXPECT_EQ(client.outcome(), IBV_WC_WR_FLUSH_ERR);
    EXPECT_EQ(client.async_events(), Events{});
    EXPECT_EQ(server.async_events(), Events{IBV_EVENT_QP_REQ_ERR});
}

TEST_F(SimTransfers, OnIwarpARefusedWriteSucceedsAndLandsInPart) {
    start_iwarp();
    connect();
    client.memory[0] = client.memory[4096] = 'a';
    auto entry = client.bytes(0, 4096 + 2);
    const size_t offset = server.memory.size() - 4096 - 1;
    client.post(rdma(IBV_WR_RDMA_WRITE, entry, offset));
    EXPECT_EQ(client.outcome(), IBV_WC_SUCCESS);
    EXPECT_EQ(client.next_event().type, RDMA_CM_EVENT_DISCONNECTED);
    EXPECT_EQ(client.async_events(), Events{});
    EXPECT_EQ(server.memory[offset], 'a');
    EXPECT_EQ(server.memory.back(), '.');
}

TEST_F(SimTransfers, OnIwarpAReadSinkNeedsRemoteWriteAndLatePostsNeverFlush) {
    start_iwarp();
    connect();
    auto entry = client.bytes(0, 8);
    entry.lkey = client.enroll(client.memory.data(), 8, IBV_ACCESS_LOCAL_WRITE)->lkey;
    client.post(rdma(IBV_WR_RDMA_READ, entry));
    client.post(send(entry));
    EXPECT_EQ(client.outcome(), IBV_WC_LOC_PROT_ERR);
    EXPECT_EQ(broken_rules(), "local-key");
}

TEST_F(SimTransfers, ArmingIsOneShotAndCoversOnlyNewEntries) {
    start();
    connect();
    auto entry = client.bytes(0, 8);
    client.post(rdma(IBV_WR_RDMA_WRITE, entry));
    ibv_req_notify_cq(client.queue, 0);
    EXPECT_FALSE(readable(client.channel->fd));
    client.post(rdma(IBV_WR_RDMA_WRITE, entry));
    ASSERT_TRUE(readable(client.channel->fd));
    ibv_cq* queue = nullptr;
    void* owner = nullptr;
    ibv_get_cq_event(client.channel, &queue, &owner);
    ibv_ack_cq_events(queue, 1);
    client.post(rdma(IBV_WR_RDMA_WRITE, entry));
    EXPECT_FALSE(readable(client.channel->fd));
}

TEST_F(SimTransfers, LimitsAreEnforced) {
    Config config{.personality = Personality::iwarp};
    config.limits.message_bytes = 100;
    start(config);
    connect();
    ibv_sge entries[] = {client.bytes(0, 17), client.bytes(0, 1), client.bytes(0, 1), client.bytes(0, 101)};
    client.post(send(entries[0], IBV_SEND_INLINE));
    client.post(send(entries[3]));
    EXPECT_EQ(broken_rules(), "inline-limit message-size");
    auto gathered = send(entries[0]);
    gathered.num_sge = 3;
    client.post(gathered);
    auto read = rdma(IBV_WR_RDMA_READ, entries[0]);
    read.num_sge = 2;
    client.post(read);
    read.num_sge = 1;
    read.send_flags = IBV_SEND_FENCE;
    client.post(read);
    EXPECT_EQ(broken_rules(), "sge-limit sge-limit fenced-read");
}

TEST_F(SimTransfers, ZeroResponderResourcesForbidReads) {
    start();
    server.parameters.responder_resources = 0;
    connect();
    auto entry = client.bytes(0, 8);
    EXPECT_EQ(client.post(rdma(IBV_WR_RDMA_READ, entry)), EINVAL);
    EXPECT_EQ(broken_rules(), "read-depth");
}

TEST_F(SimTransfers, OnlyAnInlinePayloadIsReadAtOnce) {
    start({.personality = Personality::infiniband, .stepped = true});
    connect();
    auto entry = client.bytes(0, 1);
    for (const size_t offset : {0, 1}) server.receive(server.bytes(offset, 1));
    client.memory[0] = 'a';
    client.post(send(entry, IBV_SEND_INLINE));
    client.post(send(entry));
    client.memory[0] = 'b';
    settle();
    EXPECT_EQ(server.memory.substr(0, 2), "ab");
}

TEST_F(SimTransfers, AWriteOvertakesAReadUnlessItIsFenced) {
    start();
    connect();
    auto sink = client.bytes(0, 1);
    auto source = client.bytes(1, 1);
    auto read = rdma(IBV_WR_RDMA_READ, sink);
    auto write = rdma(IBV_WR_RDMA_WRITE, source);
    read.next = &write;
    client.memory[1] = 'a';
    client.post(read);
    EXPECT_EQ(client.memory[0], 'a');
    EXPECT_EQ(client.poll().at(0).opcode, IBV_WC_RDMA_READ);
    client.memory[1] = 'b';
    write.send_flags |= IBV_SEND_FENCE;
    client.post(read);
    EXPECT_EQ(client.memory[0], 'a');
}

TEST_F(SimTransfers, IwarpCompletesOutOfOrderAndLendsUnsignalledPages) {
    start_iwarp();
    connect();
    auto small = client.bytes(0, 1);
    auto page = client.bytes(4096, 4096);
    auto read = rdma(IBV_WR_RDMA_READ, small);
    auto lent = rdma(IBV_WR_RDMA_WRITE, page);
    auto last = rdma(IBV_WR_RDMA_WRITE, small);
    read.next = &lent;
    lent.next = &last;
    lent.send_flags = 0;
    set_cable(1, false);
    client.post(read);
    EXPECT_EQ(client.poll().at(0).opcode, IBV_WC_RDMA_WRITE);
    client.memory[4096] = 'x';
    set_cable(1, true);
    EXPECT_EQ(client.poll().at(0).opcode, IBV_WC_RDMA_READ);
    EXPECT_EQ(broken_rules(), "lent-pages");
}

TEST_F(SimTransfers, ACutCableExhaustsRetries) {
    start();
    connect();
    set_cable(1, false);
    auto entry = client.bytes(0, 8);
    client.post(send(entry));
    EXPECT_EQ(client.outcome(), IBV_WC_RETRY_EXC_ERR);
}

TEST_F(SimTransfers, APostCanFailMidChain) {
    start();
    connect();
    auto entry = client.bytes(0, 8);
    auto first = rdma(IBV_WR_RDMA_WRITE, entry);
    auto second = first;
    first.next = &second;
    ibv_send_wr* refused = nullptr;
    fail_call(2, "ibv_post_send");
    EXPECT_EQ(ibv_post_send(client.id->qp, &first, &refused), ENOMEM);
    EXPECT_EQ(refused, &second);
    EXPECT_EQ(client.outcome(), IBV_WC_SUCCESS);
    EXPECT_EQ(failed_call(), "ibv_post_send");
}

TEST_F(SimTransfers, FramesCanBeChangedAndInjected) {
    start();
    connect();
    for (const size_t offset : {0, 1}) server.receive(server.bytes(offset, 1));
    on_frame([](Frame& frame) { frame.bytes = {std::byte{'t'}}; });
    auto entry = client.bytes(0, 8);
    client.post(send(entry));
    inject_frame(server.id->qp->qp_num, {std::byte{'i'}});
    EXPECT_EQ(server.memory.substr(0, 2), "ti");
    EXPECT_EQ(client.outcome(), IBV_WC_SUCCESS);
}

TEST_F(SimTransfers, OverlappingRegistrationsEachCountAgainstTheMemlockLimit) {
    start({.personality = Personality::infiniband, .memlock_bytes = 44 << 10});
    EXPECT_EQ(client.enroll(client.memory.data(), client.memory.size()), nullptr);
    EXPECT_EQ(errno, ENOMEM);
}

TEST_F(SimTransfers, ARegistrationKeepsItsPagesWhenTheRangeIsDiscarded) {
    start({.personality = Personality::infiniband, .pin_pages = true});
    connect();
    constexpr size_t kSize = 2 << 20;
    auto* mapping =
        static_cast<char*>(mmap(nullptr, kSize, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    char* text = mapping + kSize / 2 - 1;
    ibv_sge entry{reinterpret_cast<uintptr_t>(text), 4, client.enroll(mapping, kSize)->lkey};
    client.post(rdma(IBV_WR_RDMA_READ, entry));
    EXPECT_STREQ(text, "....");

    std::memcpy(text, "old", 4);
    madvise(mapping, kSize, MADV_DONTNEED);
    std::memcpy(text, "new", 4);
    client.post(rdma(IBV_WR_RDMA_WRITE, entry));
    EXPECT_STREQ(server.memory.c_str(), "old");
    client.post(rdma(IBV_WR_RDMA_READ, entry, 8));
    EXPECT_EQ(broken_rules(), "stale-registration");
    munmap(mapping, kSize);
}

} // namespace
} // namespace ibx::sim
