// Peers that are late, slow, gone or back again.
#include "cases/common.h"
#include "harness/system_calls.h"

#include <netinet/in.h>
#include <sys/syscall.h>

#include <random>

namespace ibx::test {
namespace {

TEST(Peers, AListenerThatStartsLateIsReached) {
    Node node;
    const Address name = vacated_address();
    Operation sent = node.send(node.insert(name), {}, 1, FI_DELIVERY_COMPLETE);
    progress_for(30ms);
    Node late({.source = name});
    late.finish(late.receive({}, 1));
    node.finish(sent);
}

// What a host's own name may resolve to: Debian's 127.0.1.1, or the address of an interface.
std::vector<std::string> addresses_of_this_host() {
    std::vector<std::string> hosts{"127.0.1.1"};
    for (const Address& own : interface_addresses(AF_INET)) hosts.push_back(own.host());
    return hosts;
}

TEST(PeersOnShm, AListenerThatStartsLateIsReachedAtEveryAddressOfThisHost) {
    for (const std::string& host : addresses_of_this_host()) {
        Node node;
        const uint16_t port = vacated_address().port();
        Operation sent =
            node.send(node.insert(Address::parse(host.c_str(), port)), {}, 1, FI_DELIVERY_COMPLETE);
        progress_for(5ms);
        Info wildcard = first_info(hints_for({}).get(), nullptr, std::to_string(port).c_str(), FI_SOURCE);
        const Node late(std::make_shared<Domain>(std::move(wildcard)), {});
        EXPECT_EQ(node.outcome(sent).err, 0) << host;
    }
}

TEST(PeersOnShmInConfinedProcesses, AFailureToListInterfacesIsNotTakenForAnotherHost) {
    const std::string host = addresses_of_this_host().back();
    if (host.starts_with("127.")) GTEST_SKIP() << "this host has only loopback addresses";
    const Address name = Address::parse(host.c_str(), vacated_address().port());
    const LogCapture log;
    Child([name](Pipe&) {
        Node node;
        const fi_addr_t late = node.insert(name);
        deny_call(SYS_bind); // getifaddrs binds a netlink socket
        require(node.outcome(node.send(late, {}, 1)).err == EPERM, "the send fails with the true cause");
    }).join();
    EXPECT_FALSE(log.lines_with("listing network interfaces").empty());
}

TEST(Peers, OneThatNeverComesFailsItsOperationsAndIsNamed) {
    const Setting timeout("FI_IBX_CONNECT_TIMEOUT", "100ms");
    Node node;
    const Address name = vacated_address();
    const fi_addr_t nobody = node.insert(name);
    const LogCapture log;
    Payload bytes(kLarge);
    const Operation operations[] = {node.send(nobody, bytes, 1), node.read(nobody, bytes, {}), nullptr};
    Operation directed = node.receive({}, 1, 0, nobody);
    Operation undirected = node.receive({}, 1);
    node.inject(nobody, {}, 1);
    for (Operation operation : operations) EXPECT_NE(node.outcome(operation).err, 0);
    EXPECT_FALSE(log.lines_with(std::to_string(name.port())).empty());
    EXPECT_FALSE(node.has_finished(directed));
    EXPECT_FALSE(node.has_finished(undirected));
}

// Without an adapter, the address of another host is a 127.x.y.z other than this host's.
TEST(Peers, OneOnAnotherHostIsUnreachableAndALineSaysWhy) {
    const Setting timeout("FI_IBX_CONNECT_TIMEOUT", "100ms");
    Node node;
    const LogCapture log;
    const fi_addr_t far = node.insert(Address::parse("127.254.254.254", node.name().port()));
    EXPECT_EQ(node.outcome(node.send(far, {}, 1)).err, FI_EHOSTUNREACH);
    EXPECT_FALSE(log.lines_with("127.254.254.254").empty());
    EXPECT_EQ(node.statistic("connect_retries"), 0U);
}

TEST(Peers, OneThatClosesCleanlyLeavesReceivesPostedAndCanBeSucceeded) {
    Pair pair;
    pair.warm_up();
    const Address name = pair.b.name();
    Operation directed = pair.a.receive({}, 1, 0, pair.to_b);
    const LogCapture log;
    pair.b.endpoint.reset();
    expect_quiet(pair.a);
    EXPECT_EQ(log.text(), "");

    Node successor({.source = name});
    successor.inject(successor.insert(pair.a.name()), {}, 1);
    EXPECT_EQ(pair.a.finish(directed).source, pair.to_b);
    exchange(pair.a, pair.to_b, successor, kLarge);
}

TEST(PeerProcesses, AKilledOneFailsItsOwnOperationsAndNoOthers) {
    Pair pair;
    pair.warm_up();
    Node& node = pair.a;
    Partner victim(node, {}, [](Node& node, fi_addr_t parent, Pipe& pipe) {
        const Payload message(kLarge, 1);
        node.send(parent, message, 3);
        pipe.await();
    });
    node.await_arrival(3);
    victim.stop();
    Payload bytes(kLarge);
    const Operation doomed[] = {node.receive({}, 1, 0, victim.address), node.send(victim.address, bytes, 1),
                                node.send(victim.address, {}, 1, FI_DELIVERY_COMPLETE)};
    const Operation spared[] = {node.receive({}, 1, 0, pair.to_b), node.receive({}, 1)};
    const LogCapture log;
    victim.kill();
    for (Operation operation : doomed) EXPECT_EQ(node.outcome(operation).err, FI_ECONNRESET);
    EXPECT_EQ(log.lines_with("see the output of that process").size(), 1U);

    // The payload of its unexpected message died with it: a receive either fails or never sees that message.
    Operation orphan = node.receive(bytes, 3);
    fi_cancel(&node.ep()->fid, orphan);
    EXPECT_NE(node.outcome(orphan).err, 0);

    for (Operation operation : spared) {
        pair.b.inject(pair.to_a, {}, 1);
        node.finish(operation);
    }
    expect_quiet(node);
}

TEST(PeerProcesses, OneKilledAfterRemovingThisSideFailsReceivesDirectedAtIt) {
    const Setting timeout("FI_IBX_CONNECT_TIMEOUT", on_shm() ? "200ms" : "2s");
    Node node;
    Partner victim(node, {}, [](Node& node, fi_addr_t parent, Pipe& pipe) {
        node.finish(node.send(parent, {}, 1, FI_DELIVERY_COMPLETE));
        check(fi_av_remove(node.av.get(), &parent, 1, 0));
        wait_until("the two have parted", [&] { return node.statistic("peers") == 0; });
        pipe.notify();
        pipe.await();
    });
    node.finish(node.receive({}, 1));
    victim.await();
    Operation directed = node.receive({}, 2, 0, victim.address);
    victim.kill();
    EXPECT_NE(node.outcome(directed).err, 0);
}

TEST(PeerProcesses, OneKilledWhileBeingConnectedToFailsByTheDeadline) {
    const Setting timeout("FI_IBX_CONNECT_TIMEOUT", "200ms");
    Node node;
    Partner victim(node, {}, echo);
    victim.stop();
    Operation sent = node.send(victim.address, {}, 1, FI_DELIVERY_COMPLETE);
    progress_for(10ms);
    victim.kill();
    EXPECT_NE(node.outcome(sent).err, 0);
}

TEST(PeerProcesses, AStoppedOneIsNotDeclaredDead) {
    const Setting timeout("FI_IBX_PEER_TIMEOUT", on_shm() ? "100ms" : "1s");
    Node node;
    Partner partner(node, {}, echo);
    round_trip(node, partner.address, kSmall);
    partner.stop();
    const Payload message(kLarge, 1);
    Payload answer(kLarge);
    Operation received = node.receive(answer, 1, 0, partner.address);
    Operation sent = node.send(partner.address, message, 1);
    progress_for(on_shm() ? 400ms : 3s);
    partner.resume();
    node.finish(sent);
    node.finish(received);
    check_pattern(answer, 1);
}

TEST(PeerProcesses, AKilledOneIsNoticedThoughItsForkLivesOn) {
    Node node;
    Partner victim(node, {}, [](Node& node, fi_addr_t parent, Pipe& pipe) {
        node.finish(node.send(parent, {}, 1, FI_DELIVERY_COMPLETE));
        const pid_t fork_pid = check_system(fork());
        if (fork_pid != 0) pipe.send(fork_pid);
        pipe.sleep_until_readable();
        _exit(0);
    });
    const auto fork_pid = victim.receive<pid_t>();
    Operation directed = node.receive({}, 2, 0, victim.address);
    victim.kill();
    EXPECT_NE(node.outcome(directed).err, 0);
    victim.notify();
    EXPECT_EQ(wait_for_exit(fork_pid), 0);
}

void restart(bool successor_speaks_first) {
    Node node;
    Partner old(node, {}, echo);
    round_trip(node, old.address, kSmall);
    old.stop();
    const Payload message(kLarge, 1);
    const Operation doomed[] = {node.send(old.address, {}, 1, FI_DELIVERY_COMPLETE),
                                node.send(old.address, message, 1)};
    old.kill();

    Partner successor(node, {.source = old.name}, [=](Node& node, fi_addr_t parent, Pipe& pipe) {
        if (successor_speaks_first) node.inject(parent, {}, 2);
        echo(node, parent, pipe);
    });
    if (successor_speaks_first) node.finish(node.receive({}, 2));
    for (Operation operation : doomed) EXPECT_EQ(node.outcome(operation).err, FI_ECONNRESET);
    round_trip(node, old.address, kSmall);
    round_trip(node, old.address, kLarge);
    // The successor would have echoed any of its predecessor's messages.
    expect_quiet(node);
    EXPECT_EQ(node.statistic("unexpected_messages"), 0U);
    successor.notify();
    successor.join();
}

// https://github.com/ofiwg/libfabric/issues/6660
TEST(FieldBetweenProcesses, ANewProcessAtAnOldAddressIsReachedWithNoHelp) {
    restart(false);
    restart(true);
}

void kill_under_load(Node& node, const Options& options, std::minstd_rand& random) {
    Partner victim(node, options, [](Node& node, fi_addr_t parent, Pipe& pipe) {
        const Window window(node, kLarge, 1);
        pipe.send(window.remote);
        echo(node, parent, pipe);
    });
    const auto remote = victim.receive<Remote>();
    round_trip(node, victim.address, kSmall);

    constexpr size_t kTurns = 8;
    static const Payload message(kLarge, 1);
    static std::vector<Payload> sinks(2 * kTurns, Payload(kLarge));
    const uint64_t tag = random();
    std::map<Operation, View> filled;
    for (size_t turn = 0; turn < kTurns; ++turn) {
        const size_t size = kLarge >> random() % 16;
        const View bytes = View(message).first(size);
        const Buffer echoed = Buffer(sinks[2 * turn]).first(size);
        const Buffer read = Buffer(sinks[2 * turn + 1]).first(size);
        fill(echoed, 2);
        fill(read, 2);
        filled[node.receive(echoed, tag + turn, 0, victim.address)] = echoed;
        filled[node.read(victim.address, read, remote)] = read;
        filled[node.send(victim.address, bytes, tag + turn)] = {};
        filled[node.write(victim.address, bytes, remote, FI_DELIVERY_COMPLETE)] = {};
    }
    for (const auto end = Clock::now() + random() % scaled(50000, 1500, 1500) * 1us; Clock::now() < end;)
        progress();
    victim.kill();
    for (const auto& [operation, bytes] : filled)
        if (node.outcome(operation).err == 0) check_pattern(bytes, 1);
    require(node.pending() == 0, "each operation ends once");
    fi_addr_t address = victim.address;
    check(fi_av_remove(node.av.get(), &address, 1, 0));
}

void expect_no_growth(const Footprint& before) {
    wait_until("fds, threads and mappings are given back", [&] {
        const Footprint now = footprint();
        return now.fds <= before.fds && now.threads <= before.threads &&
               now.shared_mappings <= before.shared_mappings;
    });
}

TEST(PeerProcesses, KilledAtRandomUnderLoadLeaveTheSurvivorAsItWas) {
    const LogCapture log;
    std::minstd_rand random(1);
    for (const int mr_mode : {kProviderKeys, kApplicationKeys}) {
        const Options options{.mr_mode = mr_mode};
        Node node(options);
        kill_under_load(node, options, random);
        const Footprint before = footprint();
        for (size_t kill = 0; kill < scaled(2, 10, 500); ++kill) kill_under_load(node, options, random);
        expect_no_growth(before);
        // A sanitizer holds freed memory back, so only the long run can judge this.
        EXPECT_TRUE(!long_run() || footprint().resident_bytes < before.resident_bytes + 8 * kMiB);
    }
}

void outlive_a_peer_and_close() {
    Pair pair;
    exchange(pair.a, pair.to_b, pair.b, kLarge);
    pair.b.endpoint.reset();
    const Payload message(kLarge, 1);
    for (int count = 0; count < 3; ++count) pair.a.send(pair.to_b, message, 1);
    Node& node = pair.a;
    EXPECT_EQ(try_close(node.domain->domain), -FI_EBUSY);
    node.pending();
    node.pause();
    EXPECT_EQ(try_close(node.endpoint), 0);
    EXPECT_EQ(try_close(node.cq), 0);
    EXPECT_EQ(try_close(node.av), 0);
    EXPECT_EQ(try_close(node.domain->domain), 0);
    EXPECT_EQ(try_close(node.domain->fabric), 0);
}

// https://github.com/ofiwg/libfabric/issues/12016
TEST(Field, ClosingAfterAPeerHasLeftGivesEverythingBack) {
    const Setting timeout("FI_IBX_CLOSE_TIMEOUT", "10ms");
    outlive_a_peer_and_close();
    const Footprint before = footprint();
    for (size_t round = 0; round < scaled(4, 20, 100); ++round) outlive_a_peer_and_close();
    expect_no_growth(before);
    EXPECT_LE(footprint().pinned_bytes, before.pinned_bytes);
}

TEST(Cycles, OfConnectingAndClosingLeaveNothingBehind) {
    const Options options{.type = FI_EP_MSG};
    Listener listener;
    const Node first(options);
    const auto cycle = [&] {
        Node client(first.domain, options);
        exchange(client, 0, *connect(client, listener, listener.name()), kSmall);
    };
    cycle();
    const Footprint before = footprint();
    for (size_t count = 0; count < scaled(10, 100, 10000); ++count) cycle();
    expect_no_growth(before);
    EXPECT_TRUE(!long_run() || footprint().resident_bytes < before.resident_bytes + 2 * kMiB);
}

} // namespace
} // namespace ibx::test
