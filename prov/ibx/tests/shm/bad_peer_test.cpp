#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include "harness/environment.h"
#include "hung_up.h"
#include "puppet.h"

namespace ibx::test {
namespace {

using namespace shm;

struct AcceptedBadPeer : testing::Test {
    Host server;
    Puppet puppet{server};
    End& end = puppet.connect();
};

void expect_turned_away(const char* reason, const std::function<void(Puppet&)>& misbehave) {
    SCOPED_TRACE(reason);
    Host server, client;
    const LogCapture log;
    const size_t fds = footprint().fds;
    {
        Puppet puppet(server);
        misbehave(puppet);
        EXPECT_EQ(server.listener->next(), nullptr);
        server.step();
        EXPECT_TRUE(hung_up(puppet.socket));
    }
    wait_until("its descriptors are closed", [&] { return footprint().fds == fds; });
    EXPECT_EQ(log.lines_with(reason).size(), 1U);
    join(client, server);
}

void expect_answer_turned_away(const char* reason, const std::function<void(Puppet&)>& spoil) {
    expect_turned_away(reason, [&](Puppet& puppet) {
        puppet.get_memory();
        spoil(puppet);
        puppet.answer();
    });
}

TEST(BadPeer, MalformedRequestsAreDropped) {
    expect_turned_away("does not speak", [](Puppet& p) { p.socket.send(bytes_of("GET /")); });
    expect_turned_away("same release", [](Puppet& p) { p.socket.send(bytes_of("ibxs\x7f")); });
    expect_turned_away("not a request", [](Puppet& p) { p.say(Puppet::Kind::accept); });
    expect_turned_away("out of order", [](Puppet& p) {
        p.get_accepted();
        p.answer();
    });
    expect_turned_away("sealed", [](Puppet& p) {
        p.get_memory();
        send_handshake(p.socket, p.reply);
    });
    expect_answer_turned_away("malformed", [](Puppet& p) { p.reply.group = Doorbell::kGroups; });
    expect_answer_turned_away("malformed", [](Puppet& p) { p.reply.member = Doorbell::kMembers; });
    expect_answer_turned_away("malformed", [](Puppet& p) { p.reply.window = 0; });
    expect_answer_turned_away("malformed", [](Puppet& p) { p.reply.kind = Puppet::Kind::memory; });
    expect_answer_turned_away("sealed", [](Puppet& p) { p.doorbell = create_sealed("short", 8); });
    expect_answer_turned_away("sealed", [](Puppet& p) {
        p.doorbell = UniqueFd(memfd_create("unsealed", MFD_CLOEXEC));
        check_system(ftruncate(p.doorbell.get(), Doorbell::kBytes));
    });
}

// Whoever let go of it last would have to free them.
TEST(BadPeer, MemoryWithPagesBeyondItsEndIsRefused) {
    if (getpagesize() != 4096) GTEST_SKIP() << "it would take more than a huge page of this machine";
    expect_answer_turned_away("sealed", [](Puppet& p) {
        p.doorbell = UniqueFd(memfd_create("heavy", MFD_CLOEXEC | MFD_ALLOW_SEALING));
        check_system(ftruncate(p.doorbell.get(), Doorbell::kBytes));
        check_system(fallocate(p.doorbell.get(), FALLOC_FL_KEEP_SIZE, 0, 8 * kMiB));
        check_system(fcntl(p.doorbell.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL));
    });
}

TEST(BadPeer, RefusalsForChangingReasonsDoNotFloodTheLog) {
    if (geteuid() != 0) GTEST_SKIP() << "becoming another user needs root";
    Host server;
    const std::string name = socket_name(server.address());
    const LogCapture log;
    for (int caller = 0; caller < 100; ++caller) {
        check_system(seteuid(caller % 2 ? 65534 : 0));
        Socket::dial(name).send(bytes_of("GET /"));
        check_system(seteuid(0));
        EXPECT_EQ(server.listener->next(), nullptr);
    }
    EXPECT_EQ(log.lines_with("dropped").size(), 20U);
}

TEST(BadPeer, ASilentCallerHoldsNobodyUpAndIsHeardWhenItSpeaks) {
    const FdSet watcher;
    Host server, client;
    server.listener->watch(watcher, &server);
    const Puppet silent(server);
    join(client, server);
    EXPECT_FALSE(readable(watcher.fd()));

    silent.say(Puppet::Kind::connect);
    std::vector<void*> notes;
    watcher.for_each_ready([&](void* note) { notes.push_back(note); });
    EXPECT_EQ(notes, std::vector<void*>{&server});
    server.accept();
    EXPECT_FALSE(readable(watcher.fd()));
}

TEST(BadPeer, AMalformedSlotEndsThatConnectionAlone) {
    constexpr uint16_t kLastLine = kBulkBytes / kCacheLine - 1;
    Host server, client;
    const Ends bystander = join(client, server);
    for (const SlotHeader bad : {SlotHeader{2, 8, 0},
                                 {1, kMaxFrame + 1, 0},
                                 {1, kCacheLine + 1, kLastLine},
                                 {1, 100, kPaired - 1},
                                 {1, kMaxPairedFrame + 1, kPaired}}) {
        Puppet puppet(server);
        End& end = puppet.connect();
        puppet.ring_read_by(Side::acceptor).slots[0].header = SlotHeader{1, kCacheLine, kLastLine};
        puppet.ring_read_by(Side::acceptor).slots[1].header = bad;
        server.run_until("down", [&] { return end.down; });
        EXPECT_EQ(end.frames.size(), 1U);
        EXPECT_EQ(end.connection->fault.code, EPROTO);
        EXPECT_TRUE(hung_up(puppet.socket));
    }
    bystander.near.try_send(8, 0);
    server.run_until("a frame", [&] { return !bystander.far.frames.empty(); });
}

TEST_F(AcceptedBadPeer, APairInTheLastSlotEndsTheConnection) {
    Ring& ring = puppet.ring_read_by(Side::acceptor);
    for (Slot& slot : ring.slots) slot.header = SlotHeader{1, 8, 0};
    ring.slots[kSlots - 1].header = SlotHeader{1, kMaxPairedFrame, kPaired};
    server.run_until("down", [&] { return end.down; });
    EXPECT_EQ(end.frames.size(), kSlots - 1);
    EXPECT_EQ(end.connection->fault.code, EPROTO);
}

TEST_F(AcceptedBadPeer, SeesNothingInASlotButItsFrame) {
    for (size_t size = 16; size <= sizeof Slot::frame; ++size) {
        ShortFrame frame{.size = size};
        std::ranges::fill(frame.bytes, std::byte{1});
        ASSERT_TRUE(end.connection->send(frame));
        const Slot& slot = puppet.ring_read_by(Side::connector).slots[size - 16];
        EXPECT_EQ(size_t(std::ranges::count(slot.frame, std::byte{1})), size);
    }
}

TEST(BadPeer, ConsumingWhatWasNotSentEndsTheConnection) {
    for (const uint32_t claimed : {kSlots + 1, UINT32_MAX}) {
        Host server;
        Puppet puppet(server);
        puppet.reply.window = UINT16_MAX;
        End& end = puppet.connect();
        puppet.ring_read_by(Side::connector).consumed = claimed;
        EXPECT_EQ(end.send_until_refused(8), kSlots);
        server.run_until("down", [&] { return end.down; });
        EXPECT_EQ(end.connection->fault.code, EPROTO);
    }
}

TEST(BadPeer, ClearingTheDoorbellOnlyDelaysOthers) {
    Host server, client;
    const Ends honest = join(client, server);
    Puppet puppet(server);
    puppet.connect();
    server.poll_steadily();

    honest.near.try_send(8, 0);
    EXPECT_NE(puppet.memory.doorbell.take_groups(), 0U);
    server.poll_steadily();
    EXPECT_EQ(honest.far.frames.size(), 1U);
}

} // namespace
} // namespace ibx::test
