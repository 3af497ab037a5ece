// Many connections, one after another and all at once, and one very long message.
#include "simulation/allocations.h"
#include "simulation/stage.h"

namespace ibx::simulation {
namespace {

constexpr Span kIdle = 10s; // long enough for all that only traffic needs to be freed

// Runs the cycle many times, and expects the provider to hold no more at the end than after the first few.
void expect_flat(const std::function<void()>& cycle) {
    constexpr size_t kWarmUp = 20;
    const size_t cycles = long_run() ? 10'000 : 200;
    provider_holdings();
    for (size_t done = 0; done < kWarmUp; ++done) cycle();
    pass(kIdle);
    const Holdings before = provider_holdings();
    const sim::LiveObjects objects = sim::live_objects();
    const size_t fds = footprint().fds;
    const uint64_t connections = sim::counters().connections;
    for (size_t done = 0; done < cycles; ++done) cycle();
    pass(kIdle);
    const Holdings after = provider_holdings();
    EXPECT_EQ(sim::counters().connections - connections, cycles);
    EXPECT_LE(after.block_bytes, before.block_bytes);
    EXPECT_EQ(after.mapped_bytes, before.mapped_bytes);
    EXPECT_EQ(footprint().fds, fds);
    EXPECT_TRUE(sim::live_objects() == objects);
}

TEST(Cycles, OfConnectedEndpointsLeaveMemoryFlat) {
    const Stage stage;
    Listener listener;
    const auto domain = std::make_shared<Domain>(first_info(hints_for(listener.options).get()));
    expect_flat([&] {
        Node client(domain, listener.options);
        const auto server = connect(client, listener, listener.name());
        exchange(client, FI_ADDR_UNSPEC, *server, 8);
    });
}

TEST(Cycles, OfClientsLeaveAnUnconnectedServerFlat) {
    const Stage stage;
    provider_holdings(); // from here on, since the server may replace a block that it starts with
    Node server;
    const auto domain = std::make_shared<Domain>(first_info(hints_for({}).get()));
    expect_flat([&] {
        {
            Node client(domain, {});
            exchange(client, client.insert(server.name()), server, 8);
        }
        pass(20ms);
    });
}

// What the provider allocates at one end of a connection, when endpoints have talked to all on other
// hosts. The first host only makes each domain set up what it needs once.
size_t bytes_of_an_idle_peer(size_t hosts, size_t endpoints_of_each) {
    Stage stage({.adapters = int(hosts)});
    stage.set("FI_IBX_CREDITS", "2");
    stage.set("FI_IBX_MAX_CONNECTIONS", "2048");
    provider_holdings();
    std::deque<Node> nodes;
    for (size_t host = 0; host < hosts; ++host) {
        const Node& first = nodes.emplace_back(on_adapter(host));
        exchange(nodes.back(), nodes.back().insert(nodes.front().name()), nodes.front(), 8);
        for (size_t more = 1; more < endpoints_of_each; ++more)
            nodes.emplace_back(first.domain, on_adapter(host));
    }
    std::vector<std::tuple<Node*, fi_addr_t, Node*>> pairs;
    for (size_t from = endpoints_of_each; from < nodes.size(); ++from) {
        for (size_t to = (from / endpoints_of_each + 1) * endpoints_of_each; to < nodes.size(); ++to)
            pairs.emplace_back(&nodes[from], nodes[from].insert(nodes[to].name()), &nodes[to]);
    }
    for (Node& node : nodes) exchange(node, node.insert(node.name()), node, 8);
    pass(kIdle);
    const size_t before = provider_holdings().block_bytes;
    for (const auto& [from, address, to] : pairs) exchange(*from, address, *to, 8);
    pass(kIdle);
    return (provider_holdings().block_bytes - before) / pairs.size() / 2;
}

TEST(IdlePeer, StaysWithinItsMemory) {
    if (on_iwarp()) GTEST_SKIP() << "on iWARP a peer's own receive buffers outweigh all else";
    const size_t among_others = bytes_of_an_idle_peer(3, 32), alone = bytes_of_an_idle_peer(34, 1);
    std::printf("an idle peer takes %zu bytes, and %zu as the only one on its host\n", among_others, alone);
    EXPECT_LE(among_others, 2094U);
    EXPECT_LE(alone, 2520U);
}

// Every endpoint has a domain of its own, and every connect crosses another.
TEST(Crowd, AllConnectToAllAtOnce) {
    // On iWARP every connection has its own receive buffers, which makes 2 GiB for 256 endpoints.
    const size_t count = long_run() ? 256 : on_iwarp() ? 24 : 64;
    allow_all_descriptors();
    Stage stage({.adapters = 4, .stepped = true});
    stage.set("FI_IBX_CREDITS", "2");
    std::vector<std::vector<uint64_t>> inboxes(count, std::vector<uint64_t>(count));
    std::deque<Node> nodes;
    for (size_t index = 0; index < count; ++index) nodes.emplace_back(on_adapter(index % 4));
    for (Node& node : nodes) {
        for (const Node& other : nodes) node.insert(other.name());
    }
    for (size_t self = 0; self < count; ++self) {
        for (size_t other = 0; other < count; ++other) {
            const uint64_t word = self * count + other;
            check(fi_trecv(nodes[self].ep(), &inboxes[self][other], sizeof word, nullptr, other, 0, 0,
                           nullptr));
            check(fi_tinject(nodes[self].ep(), &word, sizeof word, other, 0));
        }
    }
    for (size_t self = 0; self < count; ++self) {
        wait_until("all messages arrive", [&] { return nodes[self].pending() == count; });
        for (size_t other = 0; other < count; ++other) ASSERT_EQ(inboxes[self][other], other * count + self);
    }
    pass(1s);
    EXPECT_EQ(sim::live_objects().queue_pairs, count * (count - 1));
}

TEST(Crowd, ThatOverflowsABacklogIsRetried) {
    sim::Config config;
    config.limits.backlog = 1;
    const Stage stage(config);
    Node server;
    const auto domain = std::make_shared<Domain>(first_info(hints_for({}).get()));
    std::deque<Node> clients;
    for (uint64_t tag = 0; tag < 12; ++tag) {
        Node& client = clients.emplace_back(domain, Options{});
        client.inject(client.insert(server.name()), {}, tag);
    }
    uint64_t retries = 0;
    for (uint64_t tag = 0; tag < clients.size(); ++tag) {
        server.finish(server.receive({}, tag));
        EXPECT_EQ(clients[tag].pending(), 0U);
        retries += clients[tag].statistic("connect_retries");
    }
    EXPECT_GT(retries, 0U);
}

TEST(LongMessage, IsCutToTheAdaptersLargest) {
    sim::Config config;
    config.limits.message_bytes = long_run() ? kGiB : kMiB;
    const size_t size = size_t{5} * config.limits.message_bytes;
    const Mapping message(size);
    const Mapping buffer(size);
    for (const char* rendezvous : {"read", "write"}) {
        Stage stage(config);
        stage.set("FI_IBX_RENDEZVOUS", rendezvous);
        Pair pair;
        fill(message, rendezvous[0]);
        const Operation received = pair.b.receive(buffer, 1);
        pair.a.finish(pair.a.send(pair.to_b, message, 1));
        EXPECT_EQ(pair.b.finish(received).len, size);
        check_pattern(buffer, rendezvous[0]);
        EXPECT_GE(sim::counters().rdma_bytes, size);
    }
}

} // namespace
} // namespace ibx::simulation
