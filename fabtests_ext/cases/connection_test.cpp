// FI_EP_MSG: listening, connecting, rejecting and shutting down.
#include "cases/common.h"

#include <netinet/in.h>

namespace ibx::test {
namespace {

constexpr Options kConnected{.type = FI_EP_MSG};

struct Connection : testing::Test {
    Event request(View data = {}) {
        check(fi_connect(client.ep(), &name.storage, data.data(), data.size()));
        return expect_event(listener.eq.get(), FI_CONNREQ);
    }

    Listener listener;
    Address name = listener.name();
    Node client{kConnected};
};

size_t data_limit(fid* object) {
    size_t limit = 0;
    size_t size = sizeof limit;
    check(fi_getopt(object, FI_OPT_ENDPOINT, FI_OPT_CM_DATA_SIZE, &limit, &size));
    return limit;
}

Address peer_of(const Node& node) {
    Address peer;
    size_t size = sizeof peer.storage;
    check(fi_getpeer(node.ep(), &peer.storage, &size));
    return peer;
}

TEST_F(Connection, CarriesDataBothWaysAndNamesBothEnds) {
    const Event asked = request(pattern(17, 1));
    EXPECT_EQ(asked.source, &listener.pep->fid);
    EXPECT_EQ(asked.data, pattern(17, 1));
    EXPECT_EQ(asked.info->ep_attr->type, FI_EP_MSG);

    const auto server = listener.endpoint_for(asked);
    check(fi_accept(server->ep(), pattern(30, 2).data(), 30));
    EXPECT_EQ(expect_event(server->eq.get(), FI_CONNECTED).source, &server->ep()->fid);
    const Event connected = expect_event(client.eq.get(), FI_CONNECTED);
    EXPECT_EQ(connected.source, &client.ep()->fid);
    EXPECT_EQ(connected.data, pattern(30, 2));

    EXPECT_EQ(peer_of(client).text(), name.text());
    EXPECT_EQ(peer_of(*server).text(), client.name().text());
    exchange(*server, 0, client, kSmall);
}

TEST_F(Connection, DataPastTheLimitIsCutOff) {
    const size_t limit = data_limit(&listener.pep->fid);
    EXPECT_EQ(limit, 48U);
    EXPECT_EQ(data_limit(&client.ep()->fid), limit);
    const Event asked = request(pattern(200, 1));
    EXPECT_EQ(asked.data, pattern(limit, 1));
    const auto server = listener.endpoint_for(asked);
    check(fi_accept(server->ep(), pattern(200, 2).data(), 200));
    EXPECT_EQ(expect_event(client.eq.get(), FI_CONNECTED).data, pattern(limit, 2));
}

TEST_F(Connection, ARejectionCarriesItsData) {
    const Event asked = request();
    check(fi_reject(listener.pep.get(), asked.info->handle, pattern(48, 3).data(), 48));
    const Event refusal = next_event(client.eq.get());
    EXPECT_EQ(refusal.error, FI_ECONNREFUSED);
    EXPECT_EQ(refusal.source, &client.ep()->fid);
    EXPECT_EQ(refusal.data, pattern(48, 3));

    Node second(kConnected);
    exchange(second, 0, *connect(second, listener, name), kSmall);
}

TEST_F(Connection, IsRefusedWhereNothingListens) {
    listener.pep.reset();
    Operation received = client.receive({}, 1);
    check(fi_connect(client.ep(), &name.storage, nullptr, 0));
    EXPECT_EQ(next_event(client.eq.get()).error, FI_ECONNREFUSED);
    EXPECT_NE(client.outcome(received).err, 0);
    EXPECT_LT(fi_inject(client.ep(), "", 0, 0), 0);
}

TEST_F(Connection, TimesOutWhenTheServerNeverAnswers) {
    const Setting timeout("FI_IBX_CONNECT_TIMEOUT", "200ms");
    Node impatient(kConnected);
    check(fi_connect(impatient.ep(), &name.storage, nullptr, 0));
    EXPECT_EQ(next_event(impatient.eq.get()).error, FI_ETIMEDOUT);
}

TEST_F(Connection, AnRdmEndpointIsNoListener) {
    Pair pair;
    const Address wrong = pair.a.name();
    check(fi_connect(client.ep(), &wrong.storage, nullptr, 0));
    EXPECT_NE(next_event(client.eq.get()).error, 0);
    pair.warm_up();
}

TEST_F(Connection, ClosingTheListenerRefusesWaitingRequests) {
    check(fi_connect(client.ep(), &name.storage, nullptr, 0));
    progress_for(20ms);
    EXPECT_EQ(try_close(listener.pep), 0);
    EXPECT_NE(next_event(client.eq.get()).error, 0);
}

TEST_F(Connection, ClosingAnEndpointUnacceptedRefusesItsRequest) {
    listener.endpoint_for(request()).reset();
    EXPECT_NE(next_event(client.eq.get()).error, 0);
}

TEST_F(Connection, AcceptingAClientThatHasLeftEnds) {
    const auto server = listener.endpoint_for(request());
    client.endpoint.reset();
    progress_for(20ms);
    if (fi_accept(server->ep(), nullptr, 0) != 0) return;
    Event event = next_event(server->eq.get());
    if (event.type == FI_CONNECTED) event = next_event(server->eq.get());
    EXPECT_TRUE(event.error != 0 || event.type == FI_SHUTDOWN);
}

TEST_F(Connection, ReceivesMayBePostedFirstAndEarlyMessagesWait) {
    Bytes greeting(kSmall);
    Operation received = client.receive(greeting, 1);
    const auto server = listener.endpoint_for(request());
    check(fi_accept(server->ep(), nullptr, 0));
    expect_event(server->eq.get(), FI_CONNECTED);
    server->inject(0, pattern(kSmall, 1), 1);
    server->inject(0, {}, 2);
    expect_event(client.eq.get(), FI_CONNECTED);
    client.finish(received);
    check_pattern(greeting, 1);
    client.finish(client.receive({}, 2));
}

TEST_F(Connection, EnablesItsEndpointsAndOutlivesItsListener) {
    listener.options.enable = false;
    Node lazy(listener.options);
    const auto server = connect(lazy, listener, name);
    listener.pep.reset();
    exchange(lazy, 0, *server, kLarge);
}

TEST_F(Connection, ManyClientsKeepTheirMessagesApart) {
    std::deque<Node> clients;
    std::vector<std::unique_ptr<Node>> servers;
    for (size_t index = 0; index < scaled(4, 16, 200); ++index) {
        servers.push_back(connect(clients.emplace_back(client.domain, kConnected), listener, name));
        clients.back().inject(0, {}, index);
    }
    for (size_t index = servers.size(); index-- > 0;)
        EXPECT_EQ(servers[index]->finish(servers[index]->receive({}, 0, kAnyTag)).tag, index);
}

TEST_F(Connection, ShutdownCancelsDeliversAndTellsThePeer) {
    const auto server = connect(client, listener, name);
    Operation waiting = client.receive({}, 1);
    client.inject(0, {}, 2);
    check(fi_shutdown(client.ep(), 0));
    ASSERT_TRUE(client.has_finished(waiting));
    EXPECT_EQ(client.outcome(waiting).err, FI_ECANCELED);
    EXPECT_LT(fi_inject(client.ep(), "", 0, 0), 0);

    EXPECT_EQ(expect_event(client.eq.get(), FI_SHUTDOWN).source, &client.ep()->fid);
    EXPECT_EQ(expect_event(server->eq.get(), FI_SHUTDOWN).source, &server->ep()->fid);
    server->finish(server->receive({}, 2));
    EXPECT_EQ(fi_shutdown(server->ep(), 0), 0);
}

TEST_F(Connection, ClosingTellsThePeerAndEndsItsSends) {
    const auto server = connect(client, listener, name);
    const Bytes message(kLarge);
    Operation unmatched = server->send(0, message, 1);
    client.await_arrival(1);
    client.endpoint.reset();
    expect_event(server->eq.get(), FI_SHUTDOWN);
    EXPECT_NE(server->outcome(unmatched).err, 0);
}

TEST_F(Connection, ATakenAddressIsRefusedAndAFreeOneCanBeSet) {
    Owned<fid_pep> pep;
    const auto listen_at = [&](Address address) {
        check(fi_passive_ep(listener.domain->fabric.get(), listener.domain->info.get(), out(pep), nullptr));
        check(fi_pep_bind(pep.get(), &listener.eq->fid, 0));
        const int result = fi_setname(&pep->fid, &address.storage, address.size());
        return result != 0 ? result : fi_listen(pep.get());
    };
    EXPECT_EQ(listen_at(name), -FI_EADDRINUSE);
    const Address free = vacated_address(kConnected);
    ASSERT_EQ(listen_at(free), 0);
    EXPECT_EQ(Address::of(&pep->fid).text(), free.text());
    exchange(client, 0, *connect(client, listener, free), kSmall);
}

TEST_F(Connection, AClientConnectsFromThePortThatItWasGiven) {
    Address own = vacated_address(kConnected);
    check(fi_setname(&client.ep()->fid, &own.storage, own.size()));
    const auto server = connect(client, listener, name);
    EXPECT_EQ(Address::of(&client.ep()->fid).text(), own.text());
}

TEST_F(Connection, SettingANameChoosesAPortOrSaysWhyNot) {
    EXPECT_EQ(fi_setname(&client.ep()->fid, &name.storage, name.size()), -FI_EADDRINUSE);
    Address any_port = name.without_token().with_port(0);
    check(fi_setname(&client.ep()->fid, &any_port.storage, any_port.size()));
    const Address own = client.name();
    EXPECT_NE(own.port(), 0);
    check(fi_setname(&client.ep()->fid, &any_port.storage, any_port.size()));
    EXPECT_EQ(peer_of(*connect(client, listener, name)).text(), own.text());
}

TEST_F(Connection, AnEndpointTakesOverThePassiveOneInItsInfo) {
    const Info info(fi_dupinfo(&client.info()));
    Owned<fid_pep> pep;
    check(fi_passive_ep(client.domain->fabric.get(), info.get(), out(pep), nullptr));
    Address other_family = Address::parse("::", 0);
    EXPECT_EQ(fi_setname(&pep->fid, &other_family.storage, other_family.size()), -FI_EINVAL);
    const Address reserved = Address::of(&pep->fid);
    info->handle = &pep->fid;
    Node heir(client.domain, kConnected, info.get());
    EXPECT_EQ(heir.name().text(), reserved.text());
    EXPECT_EQ(peer_of(*connect(heir, listener, name)).text(), reserved.text());

    Owned<fid_ep> ep;
    info->handle = &listener.pep->fid;
    EXPECT_EQ(fi_endpoint(client.domain->domain.get(), info.get(), out(ep), nullptr), -FI_EOPBADSTATE);
}

TEST_F(Connection, RequestsBeyondTheBacklogAreRefused) {
    int backlog = 1;
    check(fi_control(&listener.pep->fid, FI_BACKLOG, &backlog));
    const Event waiting = request();
    Node second(client.domain, kConnected);
    check(fi_connect(second.ep(), &name.storage, nullptr, 0));
    EXPECT_EQ(next_event(second.eq.get()).error, FI_ECONNREFUSED);

    check(fi_reject(listener.pep.get(), waiting.info->handle, nullptr, 0));
    Node third(client.domain, kConnected);
    exchange(third, 0, *connect(third, listener, name), kSmall);
}

// Listens at one node and connects to another, as a server and a client given these on a command line would.
void connect_by_name(const char* server_node, const char* client_node) {
    const Info hints = hints_for(kConnected);
    Listener listener(kConnected, first_info(hints.get(), server_node, "0", FI_SOURCE));
    const std::string port = std::to_string(listener.name().port());
    Node client(std::make_shared<Domain>(first_info(hints.get(), client_node, port.c_str())), kConnected);
    check(fi_connect(client.ep(), client.info().dest_addr, nullptr, 0));
    const auto server = listener.accept();
    expect_event(client.eq.get(), FI_CONNECTED);
    exchange(client, 0, *server, kSmall);
    exchange(*server, 0, client, kLarge);
}

TEST(Addresses, ByNumberAndByWildcard) {
    const std::string host = vacated_address(kConnected).host();
    connect_by_name(host.c_str(), host.c_str());
    connect_by_name(nullptr, host.c_str());
    connect_by_name("0.0.0.0", host.c_str());
}

TEST(AddressesOnShm, OnePeerUnderTwoNamesGetsEverythingInOrder) {
    for (const bool server_speaks_first : {false, true}) {
        Node server(std::make_shared<Domain>(first_info(hints_for({}).get(), nullptr, "0", FI_SOURCE)), {});
        Node client;
        const fi_addr_t by_loopback = client.insert(Address::parse("127.0.0.1", server.name().port()));
        const fi_addr_t by_own_name = client.insert(server.name());
        const fi_addr_t to_client = server.insert(client.name());
        Operation directed = client.receive({}, 1, 0, by_loopback);
        if (server_speaks_first) server.finish(server.send(to_client, {}, 1, FI_DELIVERY_COMPLETE));

        for (uint64_t number = 0; number < 6; ++number) {
            client.inject(by_loopback, {}, 2 * number);
            client.inject(by_own_name, {}, 2 * number + 1);
        }
        for (uint64_t parity : {0, 1})
            for (uint64_t number = 0; number < 6; ++number)
                EXPECT_EQ(server.finish(server.receive({}, parity, ~uint64_t{1}, to_client)).tag,
                          2 * number + parity);
        if (!server_speaks_first) server.inject(to_client, {}, 1);
        client.finish(directed);
    }
}

TEST(AddressesOnShm, ByHostNameAndLoopback) {
    connect_by_name("localhost", "localhost");
    connect_by_name(nullptr, "localhost");
    connect_by_name("127.0.0.1", "127.0.0.1");
    connect_by_name("::1", "::1");
    connect_by_name("::", "::1");
}

TEST(AddressesOnShm, APeerUnderThreeNamesLastsWhileOneIsInTheVector) {
    Node server(std::make_shared<Domain>(first_info(hints_for({}).get(), nullptr, "0", FI_SOURCE)), {});
    Node client;
    fi_addr_t names[] = {client.insert(server.name()),
                         client.insert(Address::parse("127.0.0.1", server.name().port())),
                         client.insert(Address::parse("127.0.0.2", server.name().port()))};
    for (const fi_addr_t name : names) exchange(client, name, server, kSmall);
    check(fi_av_remove(client.av.get(), &names[0], 1, 0));
    check(fi_av_remove(client.av.get(), &names[2], 1, 0));
    progress_for(50ms);
    exchange(client, names[1], server, kSmall);
    EXPECT_EQ(client.statistic("connections"), 1U);
}

// The IPv6 addresses that ibx takes as a source and that are link-local, or that are not.
std::vector<Address> ipv6_sources(bool link_local) {
    std::vector<Address> sources;
    const auto consider = [&](const Info& hints) {
        Info info;
        if (fi_getinfo(kApiVersion, nullptr, nullptr, 0, hints.get(), out(info)) != 0) return;
        Address source;
        std::memcpy(&source.storage, info->src_addr, info->src_addrlen);
        if (source.host().starts_with("fe80") == link_local) sources.push_back(source);
    };
    const Info any = hints_for({});
    any->addr_format = FI_SOCKADDR_IN6;
    consider(any);

    for (const Address& own : interface_addresses(AF_INET6)) consider(hints_for({.source = own}));
    return sources;
}

TEST(Addresses, Ipv6ServesBothEndpointTypes) {
    const auto sources = ipv6_sources(false);
    if (sources.empty()) GTEST_SKIP() << "the adapter has no global IPv6 address";
    const std::string host = sources[0].host();
    connect_by_name(host.c_str(), host.c_str());
    Pair pair({.source = sources[0]});
    EXPECT_EQ(pair.a.name().storage.ss_family, AF_INET6);
    pair.warm_up();
}

// https://github.com/ofiwg/libfabric/issues/5466
TEST(FieldOnVerbsInTheKernel, ALinkLocalAddressWorksOrFailsByTheDeadline) {
    const Setting timeout("FI_IBX_CONNECT_TIMEOUT", "2s");
    const auto sources = ipv6_sources(true);
    if (sources.empty()) GTEST_SKIP() << "the adapter has no link-local IPv6 address";
    Node a({.source = sources[0]});
    Node b({.source = sources[0]});
    // A name from another host carries that host's interface number.
    Address name = b.name();
    reinterpret_cast<sockaddr_in6&>(name.storage).sin6_scope_id = 4242;
    const LogCapture log;
    Operation received = b.receive({}, 1);
    if (a.outcome(a.send(a.insert(name), {}, 1, FI_DELIVERY_COMPLETE)).err == 0) {
        b.finish(received);
        exchange(b, b.insert(a.name()), a, kSmall);
    } else {
        EXPECT_FALSE(log.lines_with("fe80").empty());
    }
}

TEST(ConnectionBetweenProcesses, AKilledClientEndsTheServersOperations) {
    Listener listener;
    Child child([name = listener.name()](Pipe& pipe) {
        Node client(kConnected);
        connect(client, name);
        echo(client, 0, pipe);
    });
    const auto server = listener.accept();
    round_trip(*server, 0, kLarge);
    Operation waiting = server->receive({}, 1);
    child.kill();
    expect_event(server->eq.get(), FI_SHUTDOWN);
    EXPECT_NE(server->outcome(waiting).err, 0);
}

} // namespace
} // namespace ibx::test
