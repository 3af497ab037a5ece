// Sessions on datagrams alone: bad datagrams, and the failures that a queue pair would have hidden.
#include <cstring>
#include <random>

#include "link/datagram/wire.h"
#include "simulation/allocations.h"
#include "simulation/hosts.h"
#include "simulation/invariants.h"

namespace ibx::simulation {
namespace {

using datagram::Header;
using datagram::PacketType;

constexpr Span kUntilDormant = 5s;

Header header_of(const sim::Frame& packet) { return datagram::load<Header>(packet.bytes.data()); }

sim::Frame changed(sim::Frame packet, auto change) {
    Header header = header_of(packet);
    change(header);
    std::memcpy(packet.bytes.data(), &header, sizeof header);
    return packet;
}

class Datagrams : public testing::Test {
protected:
    Datagrams() { stage.set("FI_IBX_MAX_CONNECTIONS", "0"); }

    void SetUp() override {
        if (on_iwarp()) GTEST_SKIP() << "iWARP has no datagrams";
        a.emplace(on_adapter(0));
        b.emplace(on_adapter(1, {}, 7000));
        to_b = a->insert(b->name());
        exchange(*a, to_b, *b, 8);
        ASSERT_GT(a->statistic("datagram_frames"), 0U);
    }

    // The datagram that carried a short message from A to B.
    sim::Frame capture() {
        sim::Frame captured;
        sim::on_datagram([&](sim::Frame& packet) {
            if (header_of(packet).type == PacketType::data && captured.bytes.empty()) captured = packet;
            return true;
        });
        exchange(*a, to_b, *b, 8);
        pass(100ms);
        sim::on_datagram({});
        return captured;
    }

    void expect_to_be_dropped(const std::vector<sim::Frame>& packets) {
        const uint64_t drops = b->statistic("datagram_drops");
        const uint64_t sent = sim::counters().datagrams;
        fail_allocation(1);
        for (const sim::Frame& packet : packets) sim::inject_datagram(packet.to, packet.bytes, packet.from);
        progress();
        run_pending();
        EXPECT_EQ(failed_allocation(), "");
        fail_allocation(0);
        EXPECT_EQ(b->statistic("datagram_drops") - drops, packets.size());
        EXPECT_EQ(sim::counters().datagrams, sent) << "a bad datagram was answered";
        EXPECT_EQ(b->pending(), 0U);
    }

    void crash_b() {
        sim::set_cable(1, false);
        b.reset();
        sim::set_cable(1, true);
    }

    Stage stage{{.adapters = 2}};
    LogCapture log;
    std::optional<Node> a, b;
    fi_addr_t to_b = 0;
};

TEST_F(Datagrams, ThatAreBadAreDroppedAndCountedAndAllocateNothing) {
    const sim::Frame next = changed(capture(), [](Header& header) { ++header.sequence; });
    std::vector<sim::Frame> bad{
        changed(next, [](Header& header) { ++header.key; }),
        changed(next, [](Header& header) { header.key = 0; }),
        changed(next, [](Header& header) { header.slot = datagram::Slot(UINT32_MAX); }),
        changed(next, [](Header& header) { header.sequence += datagram::kMostInFlight; }),
        changed(next, [](Header& header) { header.type = PacketType(0); }),
        changed(next, [](Header& header) { header.type = PacketType(200); }),
        changed(next, [](Header& header) { header.type = PacketType::report; }),
        changed(next, [](Header& header) { header.type = PacketType::goodbye; }),
        changed(next, [](Header& header) { header.window = 255; }),
        changed(next, [](Header& header) { header.ack += 1000; }),
    };
    for (const size_t size : {size_t{0}, size_t{1}, sizeof(Header) - 1})
        bad.emplace_back(next).bytes.resize(size);
    expect_to_be_dropped(bad);

    pass(kUntilDormant);
    ASSERT_EQ(b->statistic("dormant_peers"), 1U);
    expect_to_be_dropped(bad);
    EXPECT_EQ(b->statistic("dormant_peers"), 1U);
    exchange(*a, to_b, *b, kMiB);
    EXPECT_EQ(a->statistic("resumes") + b->statistic("resumes"), 0U);
}

TEST_F(Datagrams, OfAnEarlierIncarnationAreDropped) {
    const sim::Frame old = capture();
    a.emplace(on_adapter(0));
    pass(100ms);
    to_b = a->insert(b->name());
    exchange(*a, to_b, *b, 8);
    pass(100ms);
    const sim::Frame fresh = capture();
    ASSERT_EQ(header_of(fresh).slot, header_of(old).slot);
    expect_to_be_dropped(
        {changed(old, [&](Header& header) { header.sequence = header_of(fresh).sequence + 1; })});
}

// With the key, a peer can spoil its own session, and nothing else.
TEST_F(Datagrams, WithRandomHeadersSpareOtherPeers) {
    std::minstd_rand random(1);
    for (int round = 0; round < 40; ++round) {
        a.emplace(on_adapter(0));
        to_b = a->insert(b->name());
        exchange(*a, to_b, *b, 8);
        sim::Frame model = capture();
        model.bytes[sizeof(Header) + 15] = std::byte{1}; // in its tag, so that no receive here matches it
        if (round % 4 == 0) pass(kUntilDormant);
        for (int count = 0; count < 20; ++count) {
            sim::Frame packet = changed(model, [&](Header& header) {
                header.sequence += random() % 4;
                header.type = PacketType(random() % 9);
            });
            constexpr size_t kAfterSlot = offsetof(Header, sequence);
            packet.bytes[kAfterSlot + random() % (sizeof(Header) - kAfterSlot)] = std::byte(random());
            packet.bytes.resize(sizeof(Header) + (random() % 2 ? 16 * (random() % 3) : random() % 4000));
            sim::inject_datagram(packet.to, packet.bytes, packet.from);
            progress();
            check_all_invariants();
        }
    }
    Node bystander(on_adapter(0));
    exchange(bystander, bystander.insert(b->name()), *b, kMiB);
}

TEST_F(Datagrams, DormantPeersGiveUpTheirAddressHandlesWhenTheAdapterHasNoMore) {
    pass(kUntilDormant);
    Node newcomer(on_adapter(0));
    ASSERT_EQ(sim::live_objects().address_handles, 2U);
    sim::fail_call(1, "ibv_create_ah");
    exchange(*a, a->insert(newcomer.name()), newcomer, 8);
    pass(100ms);
    EXPECT_EQ(sim::failed_call(), "ibv_create_ah");
    EXPECT_LE(sim::live_objects().address_handles, 3U);
    exchange(*b, b->insert(a->name()), *a, 8);
    EXPECT_EQ(b->statistic("connections"), 1U);
}

TEST_F(Datagrams, ThatAreRepeatedDeliverNothing) {
    const sim::Frame packet = capture();
    for (const Span pause : {Span{}, kUntilDormant}) {
        pass(pause);
        sim::inject_datagram(packet.to, packet.bytes, packet.from);
        pass(10ms);
    }
    EXPECT_EQ(b->statistic("datagram_duplicates"), 2U);
    EXPECT_EQ(b->statistic("unexpected_messages"), 0U);
    EXPECT_EQ(b->statistic("dormant_peers"), 1U);
}

TEST_F(Datagrams, ALostLastOneGoesAgainWithinAFewTicks) {
    bool has_dropped = false;
    sim::on_datagram([&](sim::Frame& packet) {
        return header_of(packet).type != PacketType::data || std::exchange(has_dropped, true);
    });
    const Span start = elapsed();
    exchange(*a, to_b, *b, 8);
    EXPECT_LE(elapsed() - start, 16ms);
    EXPECT_EQ(a->statistic("datagram_resends"), 1U);
    sim::on_datagram({});
}

// Every goodbye is lost, and so is all that goes for a while from one of the parting's datagrams on.
TEST_F(Datagrams, APeerThatIsRemovedGoesOnSendingWhateverIsLostOfTheParting) {
    const fi_addr_t to_a = b->insert(a->name());
    for (int first_lost = 0; first_lost < 12; ++first_lost) {
        SCOPED_TRACE(first_lost);
        int until_loss = first_lost;
        sim::on_datagram([&](sim::Frame& packet) {
            return header_of(packet).type != PacketType::goodbye && until_loss-- > 0;
        });
        check(fi_av_remove(a->av.get(), &to_b, 1, 0));
        b->inject(to_a, {}, 1);
        pass(100ms);
        sim::on_datagram([](sim::Frame& packet) { return header_of(packet).type != PacketType::goodbye; });
        a->finish(a->receive({}, 1));
        exchange(*b, to_a, *a, 8);
        to_b = a->insert(b->name());
        exchange(*a, to_b, *b, 8);
        pass(100ms);
        ASSERT_EQ(a->pending() + b->pending(), 0U) << log.text();
    }
    sim::on_datagram({});
    EXPECT_EQ(a->statistic("peers_lost") + b->statistic("peers_lost"), 0U) << log.text();
}

TEST_F(Datagrams, AFailedQueueCostsOnlyTime) {
    for (const Span pause : {Span{}, kUntilDormant}) {
        for (const int adapter : {0, 1}) {
            pass(pause);
            for (const sim::QueuePairInfo& pair : sim::queue_pairs()) {
                if (pair.adapter == adapter) sim::fail_queue_pair(pair.number);
            }
            exchange(*a, to_b, *b, 100 * kKiB);
        }
    }
    EXPECT_EQ(a->statistic("connections"), 1U);
    EXPECT_EQ(a->pending() + b->pending(), 0U) << log.text();
}

TEST_F(Datagrams, AShortOutageCostsOnlyTimeAndALongOneIsReported) {
    Bytes buffer = blank(8);
    const Bytes message = pattern(8, 1);
    const Operation received = b->receive(buffer, 1);
    sim::set_cable(1, false);
    const Operation sent = a->send(to_b, message, 1, FI_DELIVERY_COMPLETE);
    pass(kPeerTimeout * 3 / 4);
    sim::set_cable(1, true);
    a->finish(sent);
    b->finish(received);
    check_pattern(buffer, 1);

    sim::set_cable(1, false);
    const Span start = elapsed();
    EXPECT_EQ(a->outcome(a->send(to_b, message, 1, FI_DELIVERY_COMPLETE)).err, FI_ETIMEDOUT);
    EXPECT_GE(elapsed() - start, kPeerTimeout * 9 / 10);
    EXPECT_LE(elapsed() - start, kTooLongAnOutage);
}

TEST_F(Datagrams, APathThatLosesAllLongOnesIsNamed) {
    sim::on_datagram([](sim::Frame& packet) { return packet.bytes.size() < 1500; });
    const Bytes message = pattern(3000, 1);
    const Operation sent = a->send(to_b, message, 1, FI_DELIVERY_COMPLETE);
    for (int minutes = 0; minutes < 5 && !a->has_finished(sent); ++minutes) pass(1min);
    EXPECT_EQ(a->outcome(sent).err, FI_ETIMEDOUT);
    EXPECT_NE(log.text().find("MTU"), std::string::npos) << log.text();
}

TEST_F(Datagrams, AReceiveThatIsDirectedAtADeadPeerFails) {
    Bytes buffer = blank(8);
    const Operation receive = a->receive(buffer, 1, 0, to_b);
    pass(4 * kUntilDormant);
    EXPECT_EQ(b->statistic("dormant_peers"), 1U) << "being watched should not wake it";
    crash_b();
    const Span start = elapsed();
    EXPECT_EQ(a->outcome(receive).err, FI_ECONNRESET);
    EXPECT_LE(elapsed() - start, kPeerTimeout / 2);
}

TEST_F(Datagrams, ADormantPeerCostsNoDatagram) {
    pass(kUntilDormant);
    const uint64_t before = sim::counters().datagrams;
    pass(10min);
    EXPECT_EQ(sim::counters().datagrams, before);
    exchange(*a, to_b, *b, 8);
    EXPECT_EQ(sim::counters().service_lookups, 1U);
}

TEST_F(Datagrams, ReachTheSuccessorOfAPeerThatDiedWhileDormant) {
    pass(kUntilDormant);
    crash_b();
    b.emplace(on_adapter(1, {}, 7000));
    exchange(*a, to_b, *b, 8);
    EXPECT_EQ(a->pending(), 0U) << log.text();
}

TEST_F(Datagrams, ReachASuccessorWhoseOwnCallHasWokenTheOldSession) {
    pass(kUntilDormant);
    crash_b();
    b.emplace(on_adapter(1, {}, 7000));
    b->inject(b->insert(a->name()), {}, 1);
    while (a->statistic("dormant_peers") > 0) ASSERT_TRUE(serve());
    exchange(*a, to_b, *b, 8);
    a->finish(a->receive({}, 1));
}

TEST(DatagramsUnderALimit, ThatDoNotFitInMemlockAreSaidToBeMissing) {
    if (on_iwarp()) GTEST_SKIP() << "iWARP has no datagrams";
    size_t runs_without = 0;
    for (size_t limit = 512 * kKiB; limit <= 2 * kMiB; limit += 64 * kKiB) {
        Stage stage({.adapters = 2, .memlock_bytes = limit});
        stage.set("FI_IBX_MAX_CONNECTIONS", "0");
        const LogCapture log;
        try {
            Node a(on_adapter(0)), b(on_adapter(1));
            exchange(a, a.insert(b.name()), b, 8);
            if (a.statistic("datagram_frames") > 0) continue;
        } catch (const std::exception&) {
            continue; // too little for a queue pair too
        }
        ++runs_without;
        EXPECT_NE(log.text().find("no datagrams on"), std::string::npos) << limit << ": " << log.text();
    }
    EXPECT_GT(runs_without, 0U);
}

TEST(DatagramsOnRails, MoveToAnotherWhenTheirCableIsCut) {
    if (on_iwarp()) GTEST_SKIP() << "iWARP has no datagrams";
    const Hosts hosts({2, 2}, Wiring::separate_rails);
    Stage stage(hosts.configure({.retry_stretch = 1}));
    stage.set("FI_IBX_MAX_CONNECTIONS", "0");
    std::deque<Node> nodes;
    for (const int host : {0, 1}) {
        const OnHost on_host(hosts.adapters_of(host));
        nodes.emplace_back(on_adapter(host));
    }
    const fi_addr_t peer = nodes[0].insert(nodes[1].name());
    exchange(nodes[0], peer, nodes[1], 8);
    pass(kUntilDormant);
    sim::set_cable(1, false);
    const Span start = elapsed();
    exchange(nodes[0], peer, nodes[1], 64 * kKiB);
    EXPECT_LE(elapsed() - start, 2s);
    EXPECT_GE(nodes[0].statistic("rail1_bytes"), 64 * kKiB);
    EXPECT_EQ(sim::counters().connections, 0U);
}

} // namespace
} // namespace ibx::simulation
