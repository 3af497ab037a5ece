// FI_IBX_MAX_CONNECTIONS: who gets a queue pair, who gives one up, and that nothing is lost on the way.
#include <algorithm>

#include "simulation/stage.h"

namespace ibx::simulation {
namespace {

// A hub on the first adapter, and its peers on the second. Only the hub is bounded.
class Star {
public:
    Star(const char* bound, size_t peer_count, sim::Config config = {})
        : stage_((config.adapters = 2, config)) {
        stage_.set("FI_IBX_CREDITS", "8");
        {
            const Setting setting("FI_IBX_MAX_CONNECTIONS", bound);
            hub.emplace(on_adapter(0, {.mr_mode = kProviderKeys}));
        }
        for (size_t index = 0; index < peer_count; ++index) {
            Node& peer = peers.emplace_back(on_adapter(1, {.mr_mode = kProviderKeys}));
            peer.insert(hub->name());
            hub->insert(peer.name());
        }
    }

    // The messages are numbered, so that one which is lost, repeated or overtaken shows.
    void stream(size_t peer, size_t count, bool from_hub = true) {
        Node& from = from_hub ? *hub : peers[peer];
        Node& to = from_hub ? peers[peer] : *hub;
        std::vector<uint64_t> words(count);
        std::vector<Operation> receives;
        receives.reserve(count);
        for (uint64_t& word : words)
            receives.push_back(to.receive({reinterpret_cast<uint8_t*>(&word), sizeof word}, 1));
        for (uint64_t number = next_; number < next_ + count; ++number)
            from.inject(from_hub ? peer : 0, {reinterpret_cast<const uint8_t*>(&number), sizeof number}, 1);
        for (const Operation receive : receives) to.finish(receive);
        for (const uint64_t word : words) ASSERT_EQ(word, next_++);
        most_queue_pairs = std::max(most_queue_pairs, queue_pairs());
    }
    void greet_all() {
        for (size_t peer = 0; peer < peers.size(); ++peer) stream(peer, 1, peer % 2);
    }
    [[nodiscard]] bool is_connected(size_t peer) const {
        return peers[peer].statistic("connected_peers") == 1;
    }
    static size_t queue_pairs() {
        return std::ranges::count_if(sim::queue_pairs(), [](const sim::QueuePairInfo& pair) {
            return pair.adapter == 0 && !pair.datagram;
        });
    }

private:
    Stage stage_;
    uint64_t next_ = 0;

public:
    LogCapture log;
    std::optional<Node> hub;
    std::deque<Node> peers;
    size_t most_queue_pairs = 0;
};

class BoundBesideDatagrams : public testing::Test {
    void SetUp() override {
        if (on_iwarp()) GTEST_SKIP() << "iWARP has no datagrams";
    }
};

TEST(Bound, ChangesNothingForAJobWithinIt) {
    Star star("4", 4);
    star.greet_all();
    pass(1min);
    star.greet_all();
    EXPECT_EQ(sim::counters().connections, 4U);
    EXPECT_EQ(sim::live_objects().queue_pairs, 8U) << "a queue pair for datagrams was opened";
    EXPECT_EQ(star.hub->statistic("datagram_frames"), 0U);
}

TEST_F(BoundBesideDatagrams, PeersPastItUseThemWhoeverCalls) {
    Star star("2", 8);
    star.greet_all();
    EXPECT_EQ(sim::counters().connections, 2U);
    for (size_t peer = 0; peer < 8; ++peer)
        EXPECT_EQ(star.peers[peer].statistic("datagram_frames") > 0, peer >= 2) << peer;
    EXPECT_EQ(star.log.text(), "");
}

TEST_F(BoundBesideDatagrams, FollowsTheAdapterByDefault) {
    sim::Config config;
    config.limits.queue_pairs_per_context = 32;
    Star star("auto", 40, config);
    star.greet_all();
    EXPECT_EQ(star.most_queue_pairs, 8U);
    EXPECT_EQ(star.hub->statistic("refused_queue_pairs"), 0U);
}

TEST_F(BoundBesideDatagrams, ABusyPeerTakesTheQueuePairOfAnIdleOne) {
    for (const bool from_hub : {true, false}) {
        sim::Config config;
        config.datagram_faults = {.loss = 0.02, .duplication = 0.02, .reordering = 0.02};
        Star star("1", 3, config);
        star.greet_all();
        ASSERT_TRUE(star.is_connected(0));
        for (const size_t busy : {2, 1, 0}) {
            for (int burst = 0; burst < 60; ++burst) {
                star.stream(busy, 50, from_hub);
                // The one that gives way still has a word to say now and then.
                if (burst % 2 == 0) star.stream((busy + 1) % 3, 1, burst % 4);
                pass(100ms);
            }
            EXPECT_TRUE(star.is_connected(busy)) << busy;
            const uint64_t by_datagrams = star.hub->statistic("datagram_frames");
            star.stream(busy, 50, !from_hub);
            EXPECT_EQ(star.hub->statistic("datagram_frames"), by_datagrams);
        }
        EXPECT_EQ(star.most_queue_pairs, 1U);
        EXPECT_EQ(sim::counters().connections, 4U);
        EXPECT_EQ(star.hub->statistic("connections"), 3U) << "a session was ended by a move";
        EXPECT_EQ(star.log.text(), "");
    }
}

TEST_F(BoundBesideDatagrams, BusyPeersDoNotTakeTurns) {
    Star star("2", 6);
    for (int round = 0; round < 120; ++round) {
        for (size_t peer = 0; peer < 6; ++peer) star.stream(peer, 80, round % 2);
        pass(250ms);
    }
    EXPECT_EQ(sim::counters().connections, 2U);
    EXPECT_EQ(star.hub->statistic("retired_queue_pairs"), 0U);
}

// The hub's software sees none of those writes.
TEST_F(BoundBesideDatagrams, APeerThatOnlyWritesKeepsItsQueuePair) {
    Star star("1", 2);
    star.greet_all();
    Bytes memory = blank(8);
    const Bytes word = pattern(8, 1);
    const Region region = star.hub->expose(memory);
    for (int round = 0; round < 100; ++round) {
        star.peers[0].finish(star.peers[0].write(0, word, region.remote));
        star.stream(1, 80);
        pass(200ms);
    }
    EXPECT_EQ(sim::counters().connections, 1U);
    EXPECT_EQ(star.hub->statistic("served_rma_ops"), 0U);
}

TEST_F(BoundBesideDatagrams, AnAdapterThatRefusesQueuePairsCostsOnlySpeed) {
    for (const int full : {0, 1}) {
        Star star("auto", 4);
        sim::refuse_queue_pairs(full, true);
        star.greet_all();
        for (size_t peer = 0; peer < 4; ++peer) exchange(*star.hub, peer, star.peers[peer], 2 * kMiB);
        EXPECT_EQ(sim::counters().connections, 0U);
        EXPECT_NE(star.log.text().find("refuses a queue pair"), std::string::npos);

        sim::refuse_queue_pairs(full, false);
        pass(1min);
        exchange(*star.hub, 3, star.peers[3], 2 * kMiB);
        pass(100ms);
        EXPECT_TRUE(star.is_connected(3));
    }
}

// The calls to a host that is cut off fill the queue for longer than the timeout.
TEST(Bound, CallsThatWaitTheirTurnDoNotTimeOut) {
    constexpr uint16_t kUnanswered = 600;
    Stage stage({.adapters = 3, .retry_stretch = 1});
    stage.set("FI_IBX_MAX_CONNECTIONS", on_iwarp() ? "2048" : "0");
    stage.set("FI_IBX_CONNECT_TIMEOUT", "200ms");
    const LogCapture log;
    Node caller(on_adapter(0)), called(on_adapter(1));
    sim::set_cable(2, false);
    for (uint16_t port = 1; port <= kUnanswered; ++port)
        caller.send(caller.insert(on_adapter(2, {}, port).source), {}, 1);
    const Span start = elapsed();
    exchange(caller, caller.insert(called.name()), called, 8);
    EXPECT_GT(elapsed() - start, 200ms);
}

sim::Config without_datagrams() {
    sim::Config config;
    config.limits.datagrams = false;
    return config;
}

TEST(Bound, RecyclesConnectionsWhereThereAreNoDatagrams) {
    for (const char* bound : {"0", "1", "3"}) {
        Star star(bound, 10, without_datagrams());
        for (int round = 0; round < 3; ++round) {
            for (size_t peer = 0; peer < 10; ++peer) star.stream(peer, 20);
        }
        EXPECT_LE(star.most_queue_pairs, std::max(std::stoul(bound), 1UL));
        for (size_t peer = 0; peer < 10; ++peer) star.stream(peer, 20, false);
        pass(5s);
        EXPECT_LE(Star::queue_pairs(), std::stoul(bound));
        EXPECT_EQ(star.hub->statistic("connections"), 10U);
        EXPECT_EQ(star.hub->statistic("resumes"), 0U);
        EXPECT_EQ(star.log.text(), "");
    }
}

TEST(Bound, AboveWhatTheAdapterAllowsCostsOnlySpeed) {
    for (sim::Config config : {sim::Config{}, without_datagrams()}) {
        config.limits.queue_pairs_per_context = 6;
        Star star("256", 20, config);
        star.greet_all();
        pass(20s);
        star.greet_all();
        EXPECT_GT(star.hub->statistic("refused_queue_pairs"), 0U);
        EXPECT_EQ(star.hub->statistic("peers_lost"), 0U);
    }
}

TEST(Bound, AReceiveThatIsDirectedAtAParkedPeerHearsOfItsDeath) {
    Star star("0", 1, without_datagrams());
    star.greet_all();
    Bytes buffer = blank(8);
    const Operation receive = star.hub->receive(buffer, 2, 0, 0);
    wait_until("the peer is parked", [] { return Star::queue_pairs() == 0; });
    sim::set_cable(1, false);
    star.peers.clear();
    sim::set_cable(1, true);
    const Span start = elapsed();
    EXPECT_EQ(star.hub->outcome(receive).err, FI_ECONNRESET);
    EXPECT_LE(elapsed() - start, kPeerTimeout);
}

} // namespace
} // namespace ibx::simulation
