// Ports that connect by datagrams: InfiniBand with no IP address, and RoCE with no rdma_cm.
#include <rdma/fi_cm.h>

#include <cstring>

#include "simulation/allocations.h"
#include "simulation/hosts.h"

namespace ibx::simulation {
namespace {

// Places in a datagram of the connection manager, and the types of its messages.
constexpr size_t kVersionByte = 2, kTypeByte = 3, kIdByte = 8, kDestinationByte = 32, kHeaderSize = 64;
enum CmType : uint8_t { kRequest = 1, kPending, kReply, kReady, kReject, kDisconnect, kDisconnected };

constexpr Options kConnected{.type = FI_EP_MSG};

Buffer raw(auto& object) { return {reinterpret_cast<uint8_t*>(&object), sizeof object}; }

enum class Network { infiniband, roce };

sim::Config configure(Network network, sim::Config config = {.adapters = 2}) {
    config.personality = sim::Personality::infiniband;
    config.limits = sim::limits_of(config.personality);
    config.ports.resize(config.adapters);
    for (sim::PortShape& port : config.ports) {
        port.ethernet = network == Network::roce;
        port.no_ip = network == Network::infiniband;
    }
    config.rdma_cm = network == Network::infiniband;
    return config;
}

template <typename Thing = Node>
std::unique_ptr<Thing> open_on(int adapter, const Options& options = {}) {
    const OnHost host({adapter});
    return std::make_unique<Thing>(options);
}

bool is_handshake(const sim::Frame& frame) {
    return frame.bytes.size() >= kHeaderSize && std::memcmp(frame.bytes.data(), "cm", 2) == 0;
}

bool has_type(const sim::Frame& frame, CmType type) {
    return is_handshake(frame) && frame.bytes[kTypeByte] == std::byte{type};
}

// A process opens that of its connection manager first.
uint32_t manager_qp_on(int adapter) {
    for (const sim::QueuePairInfo& pair : sim::queue_pairs()) {
        if (pair.datagram && pair.adapter == adapter) return pair.number;
    }
    throw std::runtime_error("the adapter has no connection manager");
}

int outcome_of_a_send(Node& from, const Address& to) {
    return from.outcome(from.send(from.insert(to), {}, 1, FI_DELIVERY_COMPLETE)).err;
}

int result_of_asking(const Info& hints) {
    Info list;
    return fi_getinfo(kApiVersion, nullptr, nullptr, 0, hints.get(), out(list));
}

struct Unhook {
    ~Unhook() { sim::on_datagram({}); }
};

class WithoutRdmaCm : public testing::TestWithParam<Network> {
protected:
    Unhook unhook_;
};

INSTANTIATE_TEST_SUITE_P(, WithoutRdmaCm, testing::Values(Network::infiniband, Network::roce),
                         [](const auto& test) {
                             return test.param == Network::roce ? "Roce" : "Infiniband";
                         });

TEST_P(WithoutRdmaCm, CarriesMessagesAndRmaAndAsksForNoPath) {
    Stage stage(configure(GetParam()));
    const auto a = open_on(0), b = open_on(1);
    EXPECT_EQ(a->info().addr_format, GetParam() == Network::roce ? FI_SOCKADDR_IN : FI_SOCKADDR_IB);
    const fi_addr_t to_b = a->insert(b->name());
    for (const size_t size : {size_t{8}, 300 * kKiB}) exchange(*a, to_b, *b, size);
    Bytes memory = pattern(64 * kKiB, 1), copy = blank(memory.size());
    const Region region = b->expose(memory);
    a->finish(a->read(to_b, copy, region.remote));
    check_pattern(copy, 1);
    EXPECT_EQ(sim::counters().path_queries, 0U);
    EXPECT_EQ(sim::live_objects().ids, 0U);
    EXPECT_EQ(a->statistic("cm_datagrams"), 2U) << "a request and a ready";
}

TEST_P(WithoutRdmaCm, AllConnectToAllThroughLossDuplicationAndReordering) {
    constexpr int kNodes = 6;
    uint64_t resends = 0;
    for (uint64_t seed = 1; seed <= (long_run() ? 500 : 9); ++seed) {
        SCOPED_TRACE(seed);
        Stage stage(configure(GetParam(), {.adapters = 3, .stepped = true, .seed = seed}));
        stage.set("FI_IBX_CREDITS", "2");
        stage.set("FI_IBX_CONNECT_TIMEOUT", "60s");
        stage.set("FI_IBX_PEER_TIMEOUT", "60s");
        stage.set("FI_IBX_MAX_CONNECTIONS", std::array{"256", "0", "1"}[seed % 3]);
        sim::set_datagram_faults({.loss = 0.3, .duplication = 0.3, .reordering = 0.3});
        std::vector<std::unique_ptr<Node>> nodes;
        nodes.reserve(kNodes);
        for (int index = 0; index < kNodes; ++index) nodes.push_back(open_on(index % 3));
        int inboxes[kNodes][kNodes]{};
        for (int from = 0; from < kNodes; ++from) {
            for (int to = 0; to < kNodes; ++to) {
                nodes[to]->receive(raw(inboxes[to][from]), from);
                int word = 100 * from + to + 1;
                nodes[from]->inject(nodes[from]->insert(nodes[to]->name()), raw(word), from);
            }
        }
        for (int to = 0; to < kNodes; ++to) {
            for (int from = 0; from < kNodes; ++from) ASSERT_EQ(nodes[to]->next().err, 0);
            for (int from = 0; from < kNodes; ++from) EXPECT_EQ(inboxes[to][from], 100 * from + to + 1);
        }
        resends += nodes.front()->statistic("cm_resends");
    }
    EXPECT_GT(resends, 0U);
}

// Every message comes twice, and the first copy of each type is lost.
TEST_P(WithoutRdmaCm, AServerHearsOfEachRequestOnceAndItsAnswerArrives) {
    Stage stage(configure(GetParam()));
    sim::set_datagram_faults({.duplication = 1});
    std::set<std::byte> lost;
    sim::on_datagram([&](sim::Frame& frame) {
        return !is_handshake(frame) || !lost.insert(frame.bytes[kTypeByte]).second;
    });
    const auto listener = open_on<Listener>(1, kConnected);
    const Address name = listener->name();

    const auto refused = open_on(0, kConnected);
    check(fi_connect(refused->ep(), &name.storage, nullptr, 0));
    const Event unwanted = expect_event(listener->eq.get(), FI_CONNREQ);
    check(fi_reject(listener->pep.get(), unwanted.info->handle, pattern(9, 1).data(), 9));
    const Event refusal = next_event(refused->eq.get());
    EXPECT_EQ(refusal.error, FI_ECONNREFUSED);
    EXPECT_EQ(refusal.data, pattern(9, 1));

    const auto client = open_on(0, kConnected);
    const auto server = connect(*client, *listener, name);
    exchange(*client, 0, *server, 8);
    check(fi_shutdown(client->ep(), 0));
    expect_event(server->eq.get(), FI_SHUTDOWN);
    pass(30s);
    uint32_t type = 0;
    fi_eq_cm_entry entry{};
    EXPECT_EQ(fi_eq_read(listener->eq.get(), &type, &entry, sizeof entry, 0), -FI_EAGAIN);
    for (const CmType each : {kRequest, kReply, kReady, kReject, kDisconnect, kDisconnected})
        EXPECT_TRUE(lost.contains(std::byte{each})) << int(each);
}

TEST_P(WithoutRdmaCm, ARequestForDatagramsIsRefusedAsOneForAQueuePairIs) {
    Stage stage(configure(GetParam()));
    stage.set("FI_IBX_MAX_CONNECTIONS", "0");
    const auto a = open_on(0), b = open_on(1, {.endpoint_key = "a key of another job"});
    const Address name = b->name();
    EXPECT_EQ(outcome_of_a_send(*a, name), FI_EACCES);
    b->endpoint.reset();
    const auto client = open_on(0, kConnected);
    check(fi_connect(client->ep(), &name.storage, nullptr, 0));
    EXPECT_EQ(next_event(client->eq.get()).error, FI_ECONNREFUSED);
}

TEST_P(WithoutRdmaCm, AServerThatTakesItsTimeIsAskedOnce) {
    Stage stage(configure(GetParam()));
    stage.set("FI_IBX_CONNECT_TIMEOUT", "120s");
    const auto listener = open_on<Listener>(1, kConnected);
    const auto client = open_on(0, kConnected);
    const Address name = listener->name();
    check(fi_connect(client->ep(), &name.storage, nullptr, 0));
    const Event request = expect_event(listener->eq.get(), FI_CONNREQ);
    pass(60s);
    const auto server = listener->endpoint_for(request);
    check(fi_accept(server->ep(), nullptr, 0));
    expect_event(client->eq.get(), FI_CONNECTED);
    expect_event(server->eq.get(), FI_CONNECTED);
}

TEST_P(WithoutRdmaCm, AConnectionResumesFromEitherSide) {
    Stage stage(configure(GetParam()));
    const auto a = open_on(0), b = open_on(1);
    const fi_addr_t to_b = a->insert(b->name()), to_a = b->insert(a->name());
    exchange(*a, to_b, *b, 8);
    for (Node* victim : {a.get(), b.get(), b.get(), a.get()}) {
        sim::fail_queue_pair(queue_pair_of(*victim));
        exchange(*a, to_b, *b, 8);
        exchange(*b, to_a, *a, 8);
        pass(100ms);
    }
    EXPECT_EQ(a->statistic("connections"), 1U);
    EXPECT_GE(a->statistic("resumes"), 4U);
}

TEST_P(WithoutRdmaCm, APeerIsFoundAgainAfterALongQuiet) {
    for (const char* bound : {"0", "1"}) {
        Stage stage(configure(GetParam(), {.adapters = 3}));
        stage.set("FI_IBX_MAX_CONNECTIONS", bound);
        const auto a = open_on(0), b = open_on(1), c = open_on(2);
        const fi_addr_t to_b = a->insert(b->name()), to_c = a->insert(c->name()), to_a = b->insert(a->name());
        for (int round = 0; round < 3; ++round) {
            for (int count = 0; count < 200; ++count) exchange(*a, to_b, *b, 8);
            pass(20s);
            for (int count = 0; count < 200; ++count) exchange(*a, to_c, *c, 8);
            pass(20s);
            exchange(*b, to_a, *a, 20 * kKiB);
        }
        EXPECT_EQ(a->statistic("connections"), 2U);
        EXPECT_GT(a->statistic("datagram_frames"), 0U);
    }
}

TEST_P(WithoutRdmaCm, AShortCutCostsOnlyTimeAndALongOneFailsTheSend) {
    Stage stage(configure(GetParam(), {.adapters = 2, .retry_stretch = 1}));
    const auto a = open_on(0), b = open_on(1);
    const fi_addr_t to_b = a->insert(b->name());
    sim::set_cable(1, false);
    const Operation first = a->send(to_b, {}, 1, FI_DELIVERY_COMPLETE);
    pass(kConnectTimeout / 3);
    sim::set_cable(1, true);
    b->finish(b->receive({}, 1));
    a->finish(first);

    sim::set_cable(1, false);
    const Span start = elapsed();
    EXPECT_EQ(a->outcome(a->send(to_b, {}, 2, FI_DELIVERY_COMPLETE)).err, FI_ETIMEDOUT);
    EXPECT_LE(elapsed() - start, kTooLongAnOutage);
}

// That is all that a peer sees of a process that is killed.
TEST_P(WithoutRdmaCm, AReceiveThatIsDirectedAtASilentPeerFails) {
    for (const char* bound : {"0", "1"}) {
        Stage stage(configure(GetParam(), {.adapters = 2, .retry_stretch = 1}));
        stage.set("FI_IBX_MAX_CONNECTIONS", bound);
        const auto a = open_on(0), b = open_on(1);
        const fi_addr_t to_b = a->insert(b->name());
        exchange(*a, to_b, *b, 8);
        const Operation directed = a->receive({}, 2, 0, to_b);
        sim::set_cable(1, false);
        const Span start = elapsed();
        EXPECT_EQ(a->outcome(directed).err, FI_ETIMEDOUT);
        EXPECT_LE((elapsed() - start) / 1ms, kTooLongAnOutage / 1ms) << bound;
    }
}

TEST_P(WithoutRdmaCm, APeerThatIsGoneIsGivenUp) {
    Stage stage(configure(GetParam()));
    const auto a = open_on(0);
    auto b = open_on(1);
    const Address name = b->name();
    b->endpoint.reset();
    const auto client = open_on(0, kConnected);
    check(fi_connect(client->ep(), &name.storage, nullptr, 0));
    EXPECT_EQ(next_event(client->eq.get()).error, FI_ECONNREFUSED) << "its process still answers";
    b.reset();
    EXPECT_EQ(outcome_of_a_send(*a, name), FI_ETIMEDOUT);
}

TEST_P(WithoutRdmaCm, AnUnknownSenderCanBeCalledByTheNameThatItsReceiverGets) {
    Stage stage(configure(GetParam(), {.adapters = 3}));
    const auto a = open_on(0), b = open_on(1, {.more_caps = FI_SOURCE_ERR}), c = open_on(2);
    const Operation received = b->receive({}, 1);
    a->finish(a->send(a->insert(b->name()), {}, 1));
    const Completion entry = b->outcome(received);
    ASSERT_EQ(entry.err, FI_EADDRNOTAVAIL);
    Address name;
    std::memcpy(&name.storage, entry.err_data, a->name().size());
    exchange(*c, c->insert(name), *a, 8);
}

TEST_P(WithoutRdmaCm, AStrayDatagramIsDroppedAndCountedAndAllocatesNothing) {
    Stage stage(configure(GetParam()));
    provider_holdings();
    std::vector<std::byte> request;
    sim::on_datagram([&](sim::Frame& frame) {
        if (has_type(frame, kRequest)) request = frame.bytes;
        return true;
    });
    const auto a = open_on(0), b = open_on(1);
    const fi_addr_t to_b = a->insert(b->name());
    exchange(*a, to_b, *b, 8);
    pass(100ms);

    const auto changed = [&](size_t place, uint8_t value, size_t size) {
        std::vector<std::byte> bytes = request;
        bytes[place] ^= std::byte{value};
        bytes.resize(size);
        return bytes;
    };
    std::vector<std::byte> unknown_ready = changed(kTypeByte, kRequest ^ kReady, kHeaderSize);
    unknown_ready[kIdByte] ^= std::byte{1};
    const std::vector<std::byte> strays[] = {{},
                                             changed(0, 0, kHeaderSize - 1),
                                             changed(0, 0, 4096),
                                             changed(0, 1, request.size()),
                                             changed(kTypeByte, 0x40, request.size()),
                                             changed(kDestinationByte, 1, request.size()),
                                             unknown_ready};
    const uint32_t to = manager_qp_on(1), from = manager_qp_on(0);
    const uint64_t sent = sim::counters().datagrams;
    fail_allocation(1);
    for (const std::vector<std::byte>& stray : strays) sim::inject_datagram(to, stray, from);
    sim::inject_datagram(to, changed(kTypeByte, kRequest ^ kDisconnect, kHeaderSize)); // not from the peer
    run_pending();
    EXPECT_EQ(failed_allocation(), "");
    fail_allocation(0);
    EXPECT_EQ(b->statistic("cm_drops"), std::size(strays) + 1);
    EXPECT_EQ(sim::counters().datagrams, sent);

    const LogCapture log;
    for (int copy = 0; copy < 2; ++copy)
        sim::inject_datagram(to, changed(kVersionByte, 2, request.size()), from);
    run_pending();
    exchange(*a, to_b, *b, 8);
    EXPECT_EQ(log.lines_with("install the same release").size(), 1U);
    EXPECT_EQ(b->statistic("resumes"), 0U);
}

// More requests come at once than the manager has receives for, and than a listener's backlog holds.
TEST_P(WithoutRdmaCm, AFloodOfRequestsLeavesNothingBehindAndKeepsNobodyOut) {
    Stage stage(configure(GetParam()));
    provider_holdings();
    std::vector<std::byte> request;
    sim::on_datagram([&](sim::Frame& frame) {
        if (has_type(frame, kRequest)) request = frame.bytes;
        return true;
    });
    const auto a = open_on(0), b = open_on(1, {.enable = false}), c = open_on(0);
    const Operation sent = a->send(a->insert(b->name()), {}, 1, FI_TRANSMIT_COMPLETE);
    pass(10ms);
    ASSERT_GT(request.size(), kHeaderSize);
    request.resize(kHeaderSize); // so that it has no greeting
    const size_t before = provider_holdings().blocks;
    const uint32_t to = manager_qp_on(1), from = manager_qp_on(0);
    for (uint32_t id = 1; id <= 3000; ++id) {
        std::memcpy(&request[kIdByte], &id, sizeof id);
        sim::inject_datagram(to, request, from);
        if (id % 300 == 0) run_pending();
    }
    EXPECT_GT(sim::counters().datagrams_without_receive, 0U);
    const size_t held = provider_holdings().blocks - before;
    EXPECT_GE(held, 1024U);
    EXPECT_LE(held, 2 * 1024U + 300) << "a record and a timer for each in the backlog, and address handles";

    check(fi_enable(b->ep()));
    a->finish(sent);
    exchange(*c, c->insert(b->name()), *b, 8);
    pass(15s);
    EXPECT_LT(provider_holdings().blocks, before + 400);
}

TEST_P(WithoutRdmaCm, ANameWithAWrongTokenIsRefused) {
    Stage stage(configure(GetParam()));
    const auto a = open_on(0), b = open_on(1, {.endpoint_key = "a key of another job"}), c = open_on(1);
    EXPECT_EQ(outcome_of_a_send(*a, b->name()), FI_EACCES);
    // In an IPv4 name a check covers the token, so there the changed name locates nothing.
    Address forged = c->name();
    raw(forged.storage)[GetParam() == Network::roce ? 8 : 42] ^= 1;
    const LogCapture log;
    EXPECT_EQ(outcome_of_a_send(*a, forged), GetParam() == Network::roce ? FI_EADDRNOTAVAIL : FI_EACCES);
    EXPECT_EQ(b->statistic("peers") + c->statistic("peers"), 0U);
}

TEST_P(WithoutRdmaCm, TheManagersQueuePairKeepsItsNumberThroughAFailure) {
    Stage stage(configure(GetParam()));
    const auto a = open_on(0), b = open_on(1);
    const Address name = b->name();
    for (const int adapter : {0, 1}) sim::fail_queue_pair(manager_qp_on(adapter));
    exchange(*a, a->insert(name), *b, 8);
}

TEST_P(WithoutRdmaCm, AfterItsAdapterIsResetAProcessKeepsItsPeersAndSaysThatItsNamesAreVoid) {
    Stage stage(configure(GetParam()));
    const auto a = open_on(0), b = open_on(1);
    const fi_addr_t to_b = a->insert(b->name()), to_a = b->insert(a->name());
    exchange(*a, to_b, *b, 8);
    const LogCapture log;
    sim::remove_adapter(1);
    pass(1s);
    sim::restore_adapter(1);
    exchange(*a, to_b, *b, 8);
    exchange(*b, to_a, *a, 8);
    EXPECT_EQ(log.lines_with("no new peer can reach").size(), 1U);
    const Node later(b->domain, {});
    EXPECT_EQ(a->outcome(a->send(a->insert(later.name()), {}, 1, FI_TRANSMIT_COMPLETE)).err, 0);
}

TEST_P(WithoutRdmaCm, TheServiceLevelAndTheTypeOfServiceApply) {
    Stage stage(configure(GetParam()));
    stage.set("FI_IBX_SERVICE_LEVEL", "5");
    stage.set("FI_IBX_TOS", "104");
    const auto a = open_on(0), b = open_on(1);
    exchange(*a, a->insert(b->name()), *b, 8);
    size_t seen = 0;
    for (const sim::QueuePairInfo& pair : sim::queue_pairs()) {
        if (pair.datagram) continue;
        EXPECT_EQ(pair.service_level, GetParam() == Network::roce ? 0 : 5);
        EXPECT_EQ(pair.type_of_service, GetParam() == Network::roce ? 104 : 0);
        ++seen;
    }
    EXPECT_EQ(seen, 2U);
}

TEST(WithoutIpoib, ThePartitionCanBeChosen) {
    sim::Config config = configure(Network::infiniband);
    config.ports[0].pkeys = {0x7fff, 0x8002, 0x8001};
    config.ports[1].pkeys = {0x8001, 0x7fff};
    Stage stage(config);
    const auto b = open_on(1);
    const LogCapture log;
    EXPECT_EQ(outcome_of_a_send(*open_on(0), b->name()), FI_EADDRNOTAVAIL);
    EXPECT_EQ(log.lines_with("in the partition 0x8001 and this process in 0x8002").size(), 1U);
    for (const char* spelling : {"0x8001", "8001", "0X0001", "1", "32769"}) {
        stage.set("FI_IBX_PKEY", spelling);
        stage.set("FI_IBX_MAX_CONNECTIONS", spelling[0] == '0' ? "0" : "1");
        const auto a = open_on(0);
        exchange(*a, a->insert(b->name()), *b, 8);
    }
    for (const char* wrong : {"0x8003", "0x8000", "0x18001", "ib0"}) {
        stage.set("FI_IBX_PKEY", wrong);
        EXPECT_NE(result_of_asking(hints_for({})), 0) << wrong;
    }
    EXPECT_EQ(log.lines_with("not in the partition FI_IBX_PKEY=0x8003; its P_Keys are: 0x8001 0x7fff").size(),
              1U);
    EXPECT_EQ(log.lines_with("expected a P_Key such as").size(), 3U);
}

TEST(WithoutIpoib, APortWithAnIpAddressStillWins) {
    sim::Config config = configure(Network::infiniband);
    config.ports[1] = {.ethernet = true, .gigabits = 10, .no_ip = false};
    Stage stage(config);
    EXPECT_STREQ(Node().info().domain_attr->name, "sim1");
    const Info hints = hints_for({});
    hints->addr_format = FI_SOCKADDR_IB;
    EXPECT_STREQ(first_info(hints.get())->domain_attr->name, "sim0");
}

TEST(WithoutIpoib, ANameHasATextFormWithoutItsSecrets) {
    Stage stage(configure(Network::infiniband));
    const auto a = open_on(0), b = open_on(1);
    const Address name = b->name();
    char text[128];
    size_t size = sizeof text;
    fi_av_straddr(a->av.get(), &name.storage, text, &size);
    EXPECT_EQ(text, "fi_sockaddr_ib://[fe80::2]:0xffff:0x106:0x0:" + std::to_string(name.port()));
    fi_addr_t by_text = 0;
    ASSERT_EQ(fi_av_insertsvc(a->av.get(), text, nullptr, &by_text, 0, nullptr), 1);
    const LogCapture log;
    const Span start = elapsed();
    EXPECT_EQ(a->outcome(a->send(by_text, {}, 1, FI_DELIVERY_COMPLETE)).err, FI_EADDRNOTAVAIL);
    EXPECT_LT(elapsed() - start, 100ms);
    EXPECT_EQ(log.lines_with("exactly as fi_getname wrote it").size(), 1U);
}

TEST(WithoutIpoib, PeersOnOneHostUseSharedMemory) {
    Stage stage(configure(Network::infiniband));
    stage.set("FI_IBX_LINK", "auto");
    const auto a = open_on(0), b = open_on(0);
    exchange(*a, a->insert(b->name()), *b, 8);
    EXPECT_GT(a->statistic("shm_frames"), 0U);
    EXPECT_EQ(sim::counters().datagrams, 0U);
}

TEST(RoceWithoutRdmaCm, TheGidCanBeChosen) {
    Stage stage(configure(Network::roce));
    const std::pair<const char*, const char*> choices[] = {
        {"1", "fe80::2"}, {"2", "192.0.2.2"}, {"5", "2001:db8::2"}};
    for (const auto& [index, host] : choices) {
        stage.set("FI_IBX_GID_INDEX", index);
        const auto a = open_on(0), b = open_on(1);
        EXPECT_EQ(b->name().host().substr(0, std::strlen(host)), host);
        exchange(*a, a->insert(b->name()), *b, 8);
    }
    stage.set("FI_IBX_GID_INDEX", "9");
    const LogCapture log;
    EXPECT_NE(result_of_asking(hints_for({})), 0);
    EXPECT_EQ(log.lines_with("has no GID at FI_IBX_GID_INDEX=9").size(), 1U);
}

TEST(RoceWithoutRdmaCm, AChosenIpv4PortIsRefusedWithTheRemedy) {
    Stage stage(configure(Network::roce));
    const auto first = open_on(0);
    const LogCapture log;
    EXPECT_THROW(Node(on_adapter(0, {}, first->name().port() ^ 1)), std::runtime_error);
    EXPECT_EQ(log.lines_with("cannot choose its port").size(), 1U);
}

TEST(WithRdmaCm, SettingsThatItOverridesAreRefusedAndAMixedJobIsToldWhy) {
    sim::Config config = configure(Network::roce);
    config.rdma_cm = true;
    Stage stage(config);
    const auto with = open_on(0);
    const LogCapture log;
    stage.set("FI_IBX_GID_INDEX", "3");
    EXPECT_THROW(open_on(1), std::runtime_error);
    EXPECT_EQ(log.lines_with("FI_IBX_GID_INDEX cannot apply to sim1").size(), 1U);

    stage.set("FI_IBX_RDMA_CM", "0");
    const auto without = open_on(1);
    EXPECT_EQ(outcome_of_a_send(*with, without->name()), FI_EADDRNOTAVAIL);
    EXPECT_EQ(outcome_of_a_send(*without, with->name()), FI_EADDRNOTAVAIL);
    EXPECT_EQ(log.lines_with("set FI_IBX_RDMA_CM=0").size(), 3U);
}

} // namespace
} // namespace ibx::simulation
