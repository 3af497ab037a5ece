// ibx_proxyd as its users and its administrator see it.

#include <netinet/in.h>
#include <rdma/fi_cm.h>
#include <sys/syscall.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>
#include <fstream>

#include "daemon_process.h"
#include "harness/harness.h"
#include "link/proxy/wire.h"

namespace ibx::test {
namespace {

constexpr uid_t kNobody = 65534;

int get_info_result() {
    fi_info* info = nullptr;
    const int result = fi_getinfo(kApiVersion, nullptr, nullptr, 0, hints_for({}).get(), &info);
    fi_freeinfo(info);
    return result;
}

bool pidfds_have_own_inodes() {
    constexpr long kPidFs = 0x50494446;
    const Fd pidfd(int(syscall(SYS_pidfd_open, getpid(), 0)));
    struct statfs system {};
    return fstatfs(pidfd.get(), &system) == 0 && system.f_type == kPidFs;
}

void echo_for_ever(Node& node, fi_addr_t parent, Pipe&) {
    for (Bytes message(100 * kKiB);;) {
        node.finish(node.receive(message, 1));
        node.finish(node.send(parent, message, 2));
    }
}

void expect_echo(Node& node, fi_addr_t partner) {
    const Bytes message = pattern(100 * kKiB, 1);
    Bytes echo(message.size());
    node.finish(node.send(partner, message, 1));
    node.finish(node.receive(echo, 2, 0, partner));
    EXPECT_EQ(echo, message);
}

// Injects patterned messages of 1 KiB, with their numbers as tags, until no more are taken. Says how many
// were.
size_t fill_the_way_to(Node& node, fi_addr_t stopped_peer) {
    constexpr size_t kTooMany = 20'000;
    size_t sent = 0;
    for (int refusals = 0; refusals < 20;) {
        const bool accepted =
            fi_tinject(node.ep(), pattern(kKiB, sent).data(), kKiB, stopped_peer, sent) == 0;
        sent += accepted;
        refusals = accepted ? 0 : refusals + 1;
        if (!accepted) progress_for(10ms);
        require(sent < kTooMany, "the sender is held back");
    }
    return sent;
}

TEST(Daemon, AMissingOneIsNamedByItsSocket) {
    const Setting link("FI_IBX_LINK", "proxy");
    const Setting path("FI_IBX_PROXY_SOCKET", "/nowhere/ibx.sock");
    const LogCapture log;
    EXPECT_EQ(get_info_result(), -FI_ENODATA);
    EXPECT_EQ(log.lines_with("there is no ibx_proxyd at \"/nowhere/ibx.sock\"").size(), 1U);
}

TEST(Daemon, APortKeepsItsInterfaceForTheClientsListOfDevices) {
    const auto record = proxy::PortRecord::of({.device = "mlx5_0", .interface = "enp129s0f1np1"});
    EXPECT_EQ(record.port().interface, "enp129s0f1np1");
}

TEST(Daemon, SigtermRemovesTheSocket) {
    DaemonProcess daemon;
    Pair pair;
    pair.warm_up();
    EXPECT_EQ(daemon.end(SIGTERM), 0);
    EXPECT_FALSE(std::filesystem::exists(daemon.socket()));
}

TEST(Daemon, ReplacesTheSocketOfAKilledOneButNothingElse) {
    DaemonProcess killed;
    const LogCapture log;
    EXPECT_EQ(run_daemon({}), 1);
    EXPECT_EQ(log.lines_with("another daemon is listening").size(), 1U);
    killed.end(SIGKILL);
    {
        const DaemonProcess successor;
        Pair().warm_up();
    }
    std::ofstream(killed.socket()) << "precious";
    EXPECT_EQ(run_daemon({}), 1);
    EXPECT_EQ(std::filesystem::file_size(killed.socket()), 8U);
}

TEST(Daemon, BadOptionsAreNamed) {
    const std::pair<std::vector<std::string>, const char*> cases[] = {
        {{"--max-memory", "lots"}, "--max-memory \"lots\""},
        {{"--allow-user", "no such"}, "no such user"},
        {{"--spin", "-1"}, "--spin \"-1\""},
        {{"--sockets-please"}, "unknown option"},
        {{"--socket"}, "needs a value"},
        {{"--socket", std::string(200, 'x')}, "too long"},
    };
    for (const auto& [arguments, complaint] : cases) {
        const LogCapture log;
        EXPECT_EQ(run_daemon(arguments), 2) << complaint;
        EXPECT_EQ(log.lines_with(complaint).size(), 1U) << complaint;
    }
}

TEST(Daemon, KillingAClientFreesAllThatWasHeldForIt) {
    const DaemonProcess daemon;
    Node node;
    const Partner survivor(node, {}, echo_for_ever);
    expect_echo(node, survivor.address);
    const size_t fds = daemon.fds(), mappings = daemon.shared_mappings();

    Partner victim(node, {}, echo_for_ever);
    expect_echo(node, victim.address);
    EXPECT_GT(daemon.fds(), fds);
    Bytes never(8);
    const Operation doomed = node.receive(never, 3, 0, victim.address);
    victim.kill();

    EXPECT_NE(node.outcome(doomed).err, 0);
    wait_until("the daemon lets go",
               [&] { return daemon.fds() <= fds && daemon.shared_mappings() <= mappings; });
    expect_echo(node, survivor.address);
}

TEST(Daemon, KillingItsLastClientsLeavesItAsItStarted) {
    const DaemonProcess daemon;
    ASSERT_EQ(get_info_result(), 0); // librdmacm keeps what it opens for this
    const size_t fds = daemon.fds();
    Child client([](Pipe& pipe) {
        Pair pair;
        pair.warm_up();
        pipe.notify();
        for (;;) exchange(pair.a, pair.to_b, pair.b, kMiB);
    });
    client.await();
    EXPECT_EQ(daemon.pinned_kib() > 0, daemon_is_on_soft_roce());
    client.kill();
    wait_until("the daemon lets go",
               [&] { return daemon.fds() <= fds && daemon.shared_mappings() + daemon.pinned_kib() == 0; });
}

TEST(Daemon, ResumesAfterItsCompletionQueueFails) {
    if (daemon_is_on_soft_roce())
        GTEST_SKIP() << "Soft-RoCE cannot be made to fail, nor removed while in use";
    const LogCapture log;
    const DaemonProcess daemon;
    Pair pair({.more_caps = FI_DIRECTED_RECV});
    pair.warm_up();
    const Operation at_a = pair.a.receive({}, 1, 0, pair.to_b);

    daemon.break_adapter();
    pair.b.inject(pair.to_a, {}, 1);
    pair.a.finish(at_a);
    wait_until("the daemon says so", [&] { return !log.lines_with("rail sim0 is back").empty(); });
    pair.warm_up();
    EXPECT_EQ(total(pair, "connections"), 2U);
}

// The reader is stopped, so most messages are in the daemon's hands when its adapter fails.
TEST(Daemon, LosesNoMessageWithItsCompletionQueue) {
    if (daemon_is_on_soft_roce()) GTEST_SKIP() << "Soft-RoCE cannot be made to fail";
    constexpr uint64_t kLast = ~uint64_t{0};
    const LogCapture log;
    const DaemonProcess daemon;
    Node node({.tx_size = 16});
    Partner reader(node, {}, [](Node& own, fi_addr_t parent, Pipe& pipe) {
        own.finish(own.send(parent, {}, 0, FI_DELIVERY_COMPLETE));
        pipe.notify();
        pipe.await();
        Bytes message(kKiB);
        for (uint64_t next = 0;; ++next) {
            const uint64_t tag = own.finish(own.receive(message, 0, kLast)).tag;
            if (tag == kLast) break;
            require(tag == next, "each message arrives once, and in order");
        }
    });
    reader.await();
    reader.stop();
    fill_the_way_to(node, reader.address);

    daemon.break_adapter();
    wait_until("the daemon says so", [&] { return !log.lines_with("rail sim0 is back").empty(); });
    reader.resume();
    reader.notify();
    node.inject(reader.address, {}, kLast);
    reader.join();
    EXPECT_EQ(node.pending(), 0U);
}

TEST(Daemon, AClientsPassiveEndpointRefusesAPortThatItsSettingsExclude) {
    if (daemon_is_on_soft_roce()) GTEST_SKIP() << "the guest has one adapter";
    const Setting two("IBX_TEST_TWO_ADAPTERS", "1");
    const DaemonProcess daemon;
    const Options msg{.type = FI_EP_MSG};
    Node outsider(msg);
    Address excluded = outsider.name();
    reinterpret_cast<sockaddr_in&>(excluded.storage).sin_port = htons(7000);

    const Setting devices("FI_IBX_DEVICES",
                          ("^" + std::string(outsider.info().nic->device_attr->name)).c_str());
    Listener listener(msg, first_info(hints_for(msg).get(), nullptr, "7000", FI_SOURCE));
    const LogCapture log;
    check(fi_connect(outsider.ep(), &excluded.storage, nullptr, 0));
    EXPECT_EQ(next_event(outsider.eq.get()).error, FI_ECONNREFUSED);
    wait_until("the reason is logged", [&] { return !log.lines_with("FI_IBX_DEVICES excludes").empty(); });
    Node client(msg);
    connect(client, listener, listener.name());
}

TEST(Daemon, KillingItFailsItsClientsOperations) {
    DaemonProcess daemon;
    const Setting never("FI_IBX_PEER_TIMEOUT", "1h"), patience("FI_IBX_CONNECT_TIMEOUT", "1h");
    Pair pair({.more_caps = FI_DIRECTED_RECV});
    pair.warm_up();
    Bytes large(kMiB), small(8);
    const Operation unmatched = pair.a.send(pair.to_b, large, 1);
    const Operation directed = pair.b.receive(small, 2, 0, pair.to_a);

    const LogCapture log;
    daemon.end(SIGKILL);
    EXPECT_EQ(pair.a.outcome(unmatched).err, FI_ECONNABORTED);
    EXPECT_EQ(pair.b.outcome(directed).err, FI_ECONNABORTED);
    EXPECT_EQ(pair.a.outcome(pair.a.send(pair.to_b, small, 1)).err, FI_ENODEV);
    EXPECT_FALSE(log.lines_with(daemon.socket()).empty());
}

TEST(Daemon, ServesOnlyTheUsersItIsToldTo) {
    if (geteuid() != 0) GTEST_SKIP() << "changing user needs root";
    for (const auto& [allowed, served] : {std::pair{"0", false}, {"12345", false}, {"65534", true}}) {
        const DaemonProcess daemon({"--allow-user", allowed});
        const LogCapture log;
        Child([served = served](Pipe&) {
            EXPECT_EQ(get_info_result(), 0); // as root, which also loads the provider while it can
            check_system(seteuid(kNobody));
            EXPECT_EQ(get_info_result(), served ? 0 : -FI_ENODATA);
            check_system(seteuid(0));
        }).join();
        EXPECT_EQ(log.lines_with("--allow-user").empty(), served);
    }
}

TEST(Daemon, RefusesPastEachLimitAndNamesIt) {
    for (const auto& [option, value] : {std::pair{"--max-connections", "5"}, {"--max-memory", "15MiB"}}) {
        const DaemonProcess daemon({option, value});
        const LogCapture log;
        Node third;
        Pair pair; // three listeners, and both ends of a connection
        pair.warm_up();
        const Bytes message(8);
        EXPECT_EQ(pair.a.outcome(pair.a.send(pair.a.insert(third.name()), message, 1)).err, FI_ENOSPC);
        EXPECT_FALSE(log.lines_with(option).empty());
        pair.warm_up();
    }
    const DaemonProcess daemon({"--max-clients", "1"});
    const LogCapture log;
    const Node first;
    Child([](Pipe&) { EXPECT_EQ(get_info_result(), -FI_ENODATA); }).join();
    EXPECT_FALSE(log.lines_with("--max-clients").empty());
}

TEST(Daemon, CountsAClientsVerbsLinkAsItsMemory) {
    const DaemonProcess daemon({"--max-memory", "7MiB"}); // enough for a connection alone
    const LogCapture log;
    Node node;
    const Partner partner(node, {}, echo_for_ever);
    const Bytes message(8);
    EXPECT_EQ(node.outcome(node.send(partner.address, message, 1)).err, FI_ENOSPC);
    EXPECT_FALSE(log.lines_with("--max-memory").empty());
}

TEST(Daemon, OneUserCannotTakeEveryPlace) {
    if (geteuid() != 0) GTEST_SKIP() << "changing user needs root";
    const std::vector<std::string> ways[] = {
        {"--allow-user", "65534", "--allow-user", "12345", "--max-clients", "4"},
        {"--allow-user", "65534", "--max-user-clients", "3"},
    };
    for (const auto& arguments : ways) {
        const LogCapture log;
        const DaemonProcess daemon(arguments);
        const auto hold_a_place = [](Pipe& pipe) {
            const Node node;
            pipe.notify();
            pipe.await();
        };
        const Node first;
        Child second(hold_a_place), third(hold_a_place);
        second.await();
        third.await();
        Child([](Pipe&) {
            EXPECT_EQ(get_info_result(), -FI_ENODATA);
            check_system(seteuid(kNobody));
            EXPECT_EQ(get_info_result(), 0);
            check_system(seteuid(0));
        }).join();
        EXPECT_FALSE(log.lines_with("--max-user-clients").empty());
    }
}

// An endpoint that only dials holds nothing in the daemon, so its process can lose its place meanwhile.
TEST(Daemon, AConnectPastMaxClientsIsToldWhy) {
    const DaemonProcess daemon({"--max-clients", "1"});
    Child late([](Pipe& pipe) {
        Node node({.type = FI_EP_MSG});
        pipe.notify();
        const auto listener = pipe.receive<Address>();
        check(fi_connect(node.ep(), &listener.storage, nullptr, 0));
        fi_eq_err_entry entry{};
        check(retry([&] { return fi_eq_readerr(node.eq.get(), &entry, 0); }));
        EXPECT_EQ(entry.err, FI_ENOSPC);
        const std::string reason =
            fi_eq_strerror(node.eq.get(), entry.prov_errno, entry.err_data, nullptr, 0);
        EXPECT_NE(reason.find("--max-clients"), reason.npos) << reason;
    });
    late.await();
    const Listener first({.type = FI_EP_MSG});
    late.send(first.name());
    late.join();
}

TEST(Daemon, TellsApartProcessesWhosePidsItCannotSee) {
    if (geteuid() != 0) GTEST_SKIP() << "a pid namespace needs root";
    if (!pidfds_have_own_inodes()) GTEST_SKIP() << "it needs Linux 6.9";
    const DaemonProcess daemon({"--max-connections", "2"}, PidNamespace::own);
    Node node; // each process has a listener and one end of a connection
    const Partner partner(node, {}, echo_for_ever);
    expect_echo(node, partner.address);
}

TEST(Daemon, AStoppedClientHoldsItsSenderBackAndLosesNothing) {
    const DaemonProcess daemon;
    Node node({.tx_size = 16});
    Partner reader(node, {}, [](Node& own, fi_addr_t parent, Pipe& pipe) {
        own.finish(own.send(parent, Bytes(1), 0, FI_DELIVERY_COMPLETE));
        pipe.notify();
        Bytes message(kKiB);
        for (size_t i = 0, count = pipe.receive<size_t>(); i < count; ++i) {
            own.finish(own.receive(message, 0, ~uint64_t{0}));
            check_pattern(message, i);
        }
    });
    reader.await();
    reader.stop();
    const size_t sent = fill_the_way_to(node, reader.address);
    reader.resume();
    reader.send(sent);
    reader.join();
}

TEST(Daemon, SleepsWhileItsClientsAreIdle) {
    const DaemonProcess daemon;
    Pair pair;
    pair.warm_up();
    usleep(200'000);
    const double before = daemon.cpu_seconds();
    sleep(2);
    const double share = (daemon.cpu_seconds() - before) / 2;
    std::printf("an idle daemon uses %.3f%% of a core\n", 100 * share);
    EXPECT_LT(share, 0.01);
}

} // namespace
} // namespace ibx::test
