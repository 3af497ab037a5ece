#include <sys/mman.h>
#include <unistd.h>

#include "harness/environment.h"
#include "link/shm/handshake.h"
#include "link/shm/layout.h"
#include "link/shm/names.h"
#include "link/shm/sealed_memory.h"
#include "rig.h"

namespace ibx::test {
namespace {

using namespace shm;

// A connector that is played by hand.
struct Puppet {
    explicit Puppet(const Address& address)
        : socket(Socket::dial(socket_name(address))),
          request{.kind = Handshake::Kind::connect, .window = kSlots, .destination = address} {}

    void send() const { send_handshake(socket, request, std::array{doorbell.get(), segment.get()}); }
    Lane& lane_read_by(Side side) const { return *reinterpret_cast<Lane*>(lanes.data() + lane_offset(side)); }
    Ring& ring_read_by(Side side) const { return lane_read_by(side).ring; }

    Socket socket;
    Handshake request;
    UniqueFd doorbell = create_sealed("doorbell", Doorbell::kBytes);
    UniqueFd segment = create_sealed("segment", kSegmentBytes);
    Mapping lanes = map_sealed(segment, kSegmentBytes);
};

struct AcceptedBadPeer : testing::Test {
    End& accept() {
        puppet.send();
        return server.answer();
    }

    Host server;
    const Puppet puppet{server.address()};
    End& end = accept();
};

void expect_turned_away(const char* reason, const std::function<void(Puppet&)>& misbehave) {
    SCOPED_TRACE(reason);
    Host server, client;
    const LogCapture log;
    const size_t fds = footprint().fds;
    {
        Puppet puppet(server.address());
        misbehave(puppet);
        EXPECT_EQ(server.listener->next(), nullptr);
        EXPECT_TRUE(puppet.socket.hung_up());
    }
    EXPECT_EQ(footprint().fds, fds);
    EXPECT_EQ(log.lines_with(reason).size(), 1U);
    join(client, server);
}

void expect_request_turned_away(const char* reason, const std::function<void(Puppet&)>& spoil) {
    expect_turned_away(reason, [&](Puppet& puppet) {
        spoil(puppet);
        puppet.send();
    });
}

TEST(BadPeer, MalformedRequestsAreDropped) {
    expect_turned_away("does not speak", [](Puppet& p) { p.socket.send(bytes_of("GET /"), {}); });
    expect_turned_away("same release", [](Puppet& p) { p.socket.send(bytes_of("ibxs\x7f"), {}); });
    expect_turned_away("sealed", [](Puppet& p) { send_handshake(p.socket, p.request, {}); });
    expect_request_turned_away("malformed", [](Puppet& p) { p.request.group = Doorbell::kGroups; });
    expect_request_turned_away("malformed", [](Puppet& p) { p.request.window = 0; });
    expect_request_turned_away("not a request", [](Puppet& p) { p.request.kind = Handshake::Kind::accept; });
    expect_request_turned_away("sealed", [](Puppet& p) { p.segment = create_sealed("short", 4096); });
    expect_request_turned_away("sealed", [](Puppet& p) {
        p.segment = UniqueFd(memfd_create("unsealed", MFD_CLOEXEC));
        check_system(ftruncate(p.segment.get(), kSegmentBytes));
    });
}

TEST(BadPeer, ASilentCallerHoldsNobodyUp) {
    Host server, client;
    const Puppet silent(server.address());
    join(client, server);
    EXPECT_FALSE(readable(server.listener->fd()));
    silent.send();
    server.answer();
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
        const Puppet puppet(server.address());
        puppet.send();
        End& end = server.answer();
        puppet.ring_read_by(Side::acceptor).slots[0].header = SlotHeader{1, kCacheLine, kLastLine};
        puppet.ring_read_by(Side::acceptor).slots[1].header = bad;
        server.run_until("down", [&] { return end.down; });
        EXPECT_EQ(end.frames.size(), 1U);
        EXPECT_EQ(end.connection->fault.code, EPROTO);
        EXPECT_TRUE(puppet.socket.hung_up());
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
        Puppet puppet(server.address());
        puppet.request.window = UINT16_MAX;
        puppet.send();
        End& end = server.answer();
        puppet.ring_read_by(Side::connector).consumed = claimed;
        EXPECT_EQ(end.send_until_refused(8), kSlots);
        server.run_until("down", [&] { return end.down; });
        EXPECT_EQ(end.connection->fault.code, EPROTO);
    }
}

TEST(BadPeer, ClearingTheDoorbellOnlyDelaysOthers) {
    Host server, client;
    const Ends honest = join(client, server);
    const Puppet puppet(server.address());
    puppet.send();
    server.answer();
    server.poll_steadily();

    honest.near.try_send(8, 0);
    EXPECT_NE(receive_handshake(puppet.socket).value().doorbell.take_groups(), 0U);
    server.poll_steadily();
    EXPECT_EQ(honest.far.frames.size(), 1U);
}

} // namespace
} // namespace ibx::test
