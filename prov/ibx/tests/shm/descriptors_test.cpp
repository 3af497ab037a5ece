// Descriptors between processes: when they are sent, and that none can make its receiver wait.

#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "harness/environment.h"
#include "harness/system_calls.h"
#include "hung_up.h"
#include "lingering.h"
#include "link/shm/shm_link.h"
#include "puppet.h"

namespace ibx::test {
namespace {

using Packet = shm::Handshake::Kind;

TEST(InFlight, MemoryGoesOnlyToAPeerWhoseLastWordAsksForIt) {
    Host server;
    const Puppet puppet(server);
    puppet.get_accepted();
    puppet.say(Packet::invite);
    puppet.say(Packet::withdraw);
    puppet.expect(Packet::ready);
    puppet.say(Packet::invite);
    puppet.expect(Packet::memory);
}

// The stalled ones accept, and then run no more.
TEST(InFlight, PeersThatStopAtTheirTurnHoldNobodyUpAndConnectLater) {
    Host client, stalled, running;
    std::vector<Ends> pairs;
    while (pairs.size() < 100) {
        End& near = client.dial(stalled.address());
        pairs.push_back({near, stalled.accept()});
    }
    join(client, running);
    for (const Ends& pair : pairs) await_up(client, stalled, pair);
}

constexpr uid_t kUnusedUser = 60999;

// Fills the user's allowance, and gives the socket that holds it.
std::pair<shm::Socket, shm::Socket> use_up_allowance() {
    const rlimit few{100, 100};
    check_system(setrlimit(RLIMIT_NOFILE, &few));
    if (geteuid() == 0) check_system(setuid(kUnusedUser));
    const UniqueFd memory = shm::create_sealed("hoarded", 8);
    auto sockets = shm::Socket::pair();
    try {
        for (;;) sockets.first.send(bytes_of("!"), std::array{memory.get(), memory.get()});
    } catch (const Failure& failure) {
        require(failure.code() == ETOOMANYREFS, "the allowance is what runs out");
    }
    return sockets;
}

TEST(InFlight, AConnectionWaitsWhileAnotherProgramHasUsedUpTheAllowance) {
    Child([](Pipe&) {
        auto hoard = use_up_allowance();
        Host client, server;
        const Ends ends{client.dial(server.address()), server.accept()};
        for (int round = 0; round < 5; ++round) {
            client.step();
            server.step();
        }
        EXPECT_FALSE(ends.near.up || ends.near.down || ends.far.down);
        hoard = {};
        await_up(client, server, ends);
    }).join();
}

TEST(InFlight, AnAllowanceThatStaysUsedUpEndsInALineThatNamesTheLimit) {
    const LogCapture log;
    Child([](Pipe&) {
        const auto hoard = use_up_allowance();
        Settings impatient = Settings::defaults();
        impatient.connect_timeout = 50ms;
        Host client, server(impatient);
        client.dial(server.address());
        End& far = server.accept();
        server.run_until("down", [&] { return far.down; });
    }).join();
    EXPECT_EQ(log.lines_with("ulimit -n").size(), 1U);
}

// Any of these that closed a lingering socket in its own thread would hang.
class LingeringSockets : public testing::Test {
protected:
    // No thread or descriptor is left waiting either.
    void TearDown() override {
        wait_until("all are closed", [&] { return footprint().threads <= threads; });
    }

    const LogCapture log;
    const size_t threads = footprint().threads;
    Lingering lingering;
    Host server, client;
    const std::string name = shm::socket_name(server.address());
};

TEST_F(LingeringSockets, DoNotStallAListener) {
    const auto callers = lingering.pass_every_way(name, bytes_of("nonsense"));
    join(client, server);
    for (const shm::Socket& caller : callers) EXPECT_TRUE(hung_up(caller));
}

TEST_F(LingeringSockets, FromAnotherUserDoNotStallAListener) {
    if (geteuid() != 0) GTEST_SKIP() << "becoming another user needs root";
    check_system(seteuid(65534));
    const auto callers = lingering.pass_every_way(name, bytes_of("nonsense"));
    check_system(seteuid(0));
    join(client, server);
}

TEST_F(LingeringSockets, InItsBacklogDoNotStallTheCloseOfAListener) {
    const auto callers = lingering.pass_every_way(name, bytes_of("nonsense"));
    server.listener.reset();
    wait_until("its name is free", [&] { return bool(shm::Socket::bind(name)); });
}

TEST_F(LingeringSockets, InPlaceOfANudgeEndThatConnection) {
    Puppet puppet(server);
    End& end = puppet.connect();
    lingering.pass(puppet.socket.fd(), bytes_of("!"));
    server.link->arm();
    server.run_until("down", [&] { return end.down; });
    EXPECT_EQ(end.connection->fault.code, EPROTO);
}

TEST_F(LingeringSockets, FromAListenerDoNotStallItsCaller) {
    const Address address = server.address();
    server.listener.reset();
    shm::Socket listening = shm::Socket::bind(name);
    listening.listen();
    End& end = client.dial(address);
    const shm::Socket accepted = listening.accept();
    lingering.pass(accepted.fd(), bytes_of("nonsense"));
    lingering.pass(accepted.fd(), bytes_of("nonsense"), 5);
    client.run_until("down", [&] { return end.down; });
}

TEST(StuckCloses, TakeABoundedNumberOfThreadsForEachUser) {
    Child([](Pipe&) {
        deny_call(SYS_close_range); // each close then blocks its thread, as one of a FUSE file would
        Lingering lingering;
        const auto [sender, receiver] = shm::Socket::pair();
        size_t taken = 0;
        try {
            for (; taken < 300; ++taken) {
                lingering.pass(sender.fd(), bytes_of("!"));
                receiver.receive({}, 1);
            }
        } catch (const Failure& failure) {
            EXPECT_EQ(failure.code(), EPROTO);
        }
        EXPECT_EQ(taken, 256U);
    }).join();
}

// The daemon's side of the rings, and a client's.
struct Proxied : testing::Test {
    Proxied() {
        daemon.link = std::make_unique<shm::ShmLink>(Settings::defaults(), LinkKind::proxy);
        client.link = std::make_unique<shm::ShmLink>(Settings::defaults(), LinkKind::proxy);
    }

    Host daemon, client;
};

TEST_F(Proxied, AClientThatLeavesItsMemoryUnreadGetsNoMore) {
    std::deque<Puppet> hoarders;
    for (size_t offers = 0; offers <= 16; ++offers) {
        const Puppet& hoarder = hoarders.emplace_back(daemon);
        End& end = hoarder.get_accepted();
        hoarder.say(Packet::invite);
        daemon.step();
        ASSERT_EQ(readable(hoarder.socket.fd()), offers < 16);
        if (offers == 16) break;
        hoarder.answer();
        daemon.run_until("down", [&] { return end.down; });
    }
    hoarders.pop_front();
    hoarders.back().expect(Packet::memory);
}

TEST_F(Proxied, TheClientFreesTheBulkPagesOfBothLanes) {
    auto [near, far] = join(client, daemon);
    const size_t before = shared_resident_bytes();
    far.send_until_refused(shm::kMaxFrame);
    client.poll_steadily();
    daemon.link->service(now() + 10s);
    daemon.link->service(now() + 20s);
    EXPECT_GT(shared_resident_bytes(), before + shm::kBulkBytes / 2)
        << "the daemon takes no lock on the file";
    EXPECT_FALSE(far.try_send(5000, 1)) << "the client is about to free the place";
    EXPECT_TRUE(far.try_send(8, 2));

    near.frames.clear();
    const size_t writables = far.writables;
    client.poll_steadily();
    EXPECT_LT(shared_resident_bytes(), before + shm::kBulkBytes / 4);
    daemon.run_until("room", [&far = far, writables] { return far.writables > writables; });
    ASSERT_TRUE(far.try_send(5000, 3));
    client.poll_steadily();
    ASSERT_EQ(near.frames.size(), 2U);
    check_pattern(near.frames[0], 2);
    check_pattern(near.frames[1], 3);
}

TEST_F(Proxied, TheDaemonFreesNoPagesWhenAsked) {
    Puppet puppet(daemon);
    End& end = puppet.connect();
    puppet.ring_read_by(shm::Side::acceptor).slots[0].header = shm::SlotHeader{1, shm::kFreeBulk};
    daemon.run_until("down", [&] { return end.down; });
    EXPECT_EQ(end.connection->fault.code, EPROTO);
}

} // namespace
} // namespace ibx::test
