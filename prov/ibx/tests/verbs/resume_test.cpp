// What a channel makes of a peer that joins it without the right, or lies about what it has received.
#include <random>

#include "link/rails/replay_log.h"
#include "link/rails/wire.h"
#include "link/verbs/connection.h"
#include "simulated.h"

namespace ibx::verbs_test {
namespace {

using rails::Fence, rails::Join, rails::KeyNotice, rails::KeyStatus, rails::LaneNumber, rails::NoticeType,
    rails::read_as, rails::Sync;

verbs::VerbsConnection& queue_pair_of(const End& end) {
    return static_cast<verbs::VerbsConnection&>(*end.connection);
}

// Host b has channels. Host a has bare queue pairs, through which the test plays the peer.
class Resume : public Simulated {
protected:
    void SetUp() override {
        Simulated::SetUp();
        net.emplace(with_window(kWindow));
        net->b.link.reset();
        net->b.device = verbs_driver().open(net->b.port, net->b.settings);
        net->b.link = net->b.device.open_link();
        net->connect(bystander, bystanders_channel);
        connect();
    }

    void TearDown() override {
        expect_to_carry(bystander, bystanders_channel);
        for (End* end : {&puppet, &channel, &bystander, &bystanders_channel}) *end = {};
        net.reset();
        Simulated::TearDown();
    }

    void connect() {
        puppet = {};
        channel = {};
        net->connect(puppet, channel);
        const verbs::Preamble preamble = queue_pair_of(puppet).peer_handshake().preamble();
        ticket = read_as<rails::Ticket>(preamble.trailer.first(sizeof ticket)).value();
        join_port = preamble.join_port;
    }

    void expect_to_carry(End& from, End& to) {
        const size_t before = to.frames.size();
        net->send(from, pattern(20, before));
        net->run_until([&] { return to.frames.size() > before || to.down; });
        EXPECT_FALSE(to.down) << to->fault.reason;
    }

    Join proven(uint32_t lane) const {
        Join join{.lane = LaneNumber{lane}, .id = ticket.id};
        join.proof = join.prove(ticket, net->a.address(), net->b.address(), false);
        return join;
    }

    bool is_admitted(End& lane, Bytes greeting) {
        lane.adopt(net->a.link->connect(net->a.address(), net->b.address().with_port(join_port), greeting));
        net->run_until([&] { return lane.up || lane.down; });
        return lane.up;
    }

    void expect_refusal(Bytes greeting) {
        End lane;
        EXPECT_FALSE(is_admitted(lane, greeting));
        EXPECT_EQ(lane->fault.code, FI_ECONNREFUSED);
        expect_to_carry(puppet, channel);
    }

    void tell(const End& via, Bytes notice) {
        net->run_until([&] { return via.down || queue_pair_of(via).send_notice(notice); });
    }

    void expect_violation(const std::string& cause) {
        net->run_until([&] { return channel.down; });
        EXPECT_EQ(channel->fault.code, EPROTO);
        EXPECT_NE(channel->fault.reason.find(cause), std::string::npos) << channel->fault.reason;
        connect();
    }

    static constexpr size_t kWindow = 8;
    std::optional<Network> net;
    End puppet, channel, bystander, bystanders_channel;
    rails::Ticket ticket{};
    uint16_t join_port = 0;
};

TEST_F(Resume, NeedsProofOfTheTicket) {
    Join join = proven(2);
    ++join.proof;
    expect_refusal(rails::bytes_of(join));
    join = proven(2);
    ++join.id;
    expect_refusal(rails::bytes_of(join));
    join = proven(2);
    join.lane = LaneNumber{4};
    expect_refusal(rails::bytes_of(join));
    expect_refusal(rails::bytes_of(proven(2)).first(sizeof join - 1));
    expect_refusal(bytes_of("hello"));

    End lane;
    ASSERT_TRUE(is_admitted(lane, rails::bytes_of(proven(2))));
    EXPECT_EQ(read_as<uint64_t>(lane->greeting()),
              proven(2).prove(ticket, net->a.address(), net->b.address(), true));
}

TEST_F(Resume, RefusesAProofThatWasMadeForAnotherAddress) {
    Join join = proven(2);
    join.proof = join.prove(ticket, net->a.address(), Address::any(AF_INET), false);
    expect_refusal(rails::bytes_of(join));
}

TEST_F(Resume, RefusesALaneNumberThatIsUsedOrNotTheCallers) {
    expect_refusal(rails::bytes_of(proven(0)));
    expect_refusal(rails::bytes_of(proven(3)));
    End lane;
    ASSERT_TRUE(is_admitted(lane, rails::bytes_of(proven(6))));
    expect_refusal(rails::bytes_of(proven(6)));
    expect_refusal(rails::bytes_of(proven(4)));
}

// Both ends then hold one ticket in one link, as those of two processes do in the proxy daemon.
TEST_F(Resume, TellsTheTwoEndsOfAChannelWithinOneLinkApart) {
    for (const size_t leaver : {0, 1}) {
        End ends[2];
        ends[0].adopt(net->b.link->connect(net->b.address(), net->listener->address(), bytes_of("hello")));
        ends[1].adopt(net->b.link->accept(net->await_request(), {}));
        net->run_until([&] { return ends[0].up && ends[1].up; });
        expect_to_carry(ends[0], ends[1]);

        sim::fail_queue_pair(sim::queue_pairs().back().number);
        expect_to_carry(ends[0], ends[1]);
        expect_to_carry(ends[1], ends[0]);

        ends[leaver] = {};
        const End& stayer = ends[1 - leaver];
        net->run_until([&] { return stayer.down; });
        EXPECT_EQ(stayer->fault.code, FI_ECONNRESET) << stayer->fault.reason;
    }
}

TEST_F(Resume, SendsAgainWhatTheFenceDoesNotCount) {
    for (uint64_t seed = 0; seed < 3; ++seed) net->send(channel, pattern(20, seed));
    End lane;
    ASSERT_TRUE(is_admitted(lane, rails::bytes_of(proven(2))));
    tell(lane, rails::bytes_of(Fence{.type = NoticeType::fence, .frames = 1}));
    net->run_until([&] { return lane.frames.size() == 2; });
    EXPECT_TRUE(lane.frames == std::vector({pattern(20, 1), pattern(20, 2)}));
}

TEST_F(Resume, RefusesACountBeyondWhatWasSent) {
    net->send(channel, pattern(20, 1));
    End lane;
    ASSERT_TRUE(is_admitted(lane, rails::bytes_of(proven(2))));
    tell(lane, rails::bytes_of(Fence{.type = NoticeType::fence, .frames = 2}));
    expect_violation("more frames than were sent");

    tell(puppet, rails::bytes_of(Sync{.type = NoticeType::synced, .frames = 1}));
    expect_violation("more frames than were sent");

    queue_pair_of(puppet).received = 1;
    net->send(puppet, pattern(20, 1));
    net->b.turn();
    net->b.clock_ahead += std::chrono::seconds(1);
    expect_violation("more frames than were sent");
}

TEST_F(Resume, RefusesMalformedNotices) {
    const auto expect = [&](Bytes notice, const char* cause) {
        tell(puppet, notice);
        expect_violation(cause);
    };
    expect({}, "unknown type");
    expect(rails::bytes_of(Sync{NoticeType{99}}), "unknown type");
    expect(rails::bytes_of(Fence{NoticeType::fence}).first(15), "wrong length");
    expect(rails::bytes_of(Fence{NoticeType::fence}), "malformed fence"); // of the lane that carries it
    expect(rails::bytes_of(Sync{NoticeType::ports}), "malformed list");
    expect(rails::bytes_of(KeyNotice{NoticeType::key, KeyStatus{9}}), "unknown status");
    expect(rails::bytes_of(Sync{NoticeType::ask_access}), "wrong length");
    expect(rails::bytes_of(rails::AccessQuestion{.count = kMaxFragments + 1}), "too many ranges");
}

TEST_F(Resume, OutlivesRandomNotices) {
    std::mt19937 random(1);
    for (int round = 0; round < 100; ++round) {
        End lanes[2];
        for (const uint32_t index : {0, 1}) is_admitted(lanes[index], rails::bytes_of(proven(2 + 2 * index)));
        for (int count = 0; count < 20 && !channel.down; ++count) {
            channel.try_send(pattern(20, count));
            rails::Notice notice{};
            notice[0] = std::byte(2 + random() % 10);
            for (const size_t at : {1, 2, 3, 4, 8, 12}) notice[at] = std::byte(random() % (at == 4 ? 6 : 2));
            const End& via = random() % 3 ? lanes[random() % 2] : puppet;
            if (!via.down) queue_pair_of(via).send_notice(notice);
            net->a.turn();
            net->b.turn();
        }
        connect();
    }
}

TEST_F(Resume, KeepsNoMoreThanTwoWindowsForAPeerThatAcknowledgesNothing) {
    const Data frame = pattern(verbs::kMaxFrame, 1);
    size_t sent = 0;
    for (int round = 0; round < 200; ++round) {
        sent += channel.try_send(frame);
        queue_pair_of(puppet).received = -1; // the frame that is about to arrive makes it 0
        net->a.turn();
        net->b.turn();
    }
    EXPECT_EQ(sent, 2 * kWindow);
    EXPECT_LE(net->b.count("replay_bytes"), 2 * kWindow * (rails::BlockPool::kLarge + 8));
}

TEST_F(Resume, GivesNoKeyOfMemoryThatIsNotForPeers) {
    Data memory(100);
    const auto status_of = [&](Access access) {
        const Registration registration =
            net->b.device.cache->register_exactly(memory.data(), memory.size(), access);
        puppet.notices.clear();
        tell(puppet,
             rails::bytes_of(KeyNotice{.type = NoticeType::ask_key, .key = registration.keys().remote}));
        net->run_until([&] { return !puppet.notices.empty(); });
        return read_as<KeyNotice>(puppet.notices.front()).value().status;
    };
    EXPECT_EQ(status_of(Access::remote_read), KeyStatus::ok);
    EXPECT_EQ(status_of(Access::local_write), KeyStatus::unknown);
}

TEST_F(Resume, SaysWhetherEveryRangeIsOpenToPeers) {
    Data memory(100);
    const auto start = reinterpret_cast<uintptr_t>(memory.data());
    const Registration readable =
        net->b.device.cache->register_exactly(memory.data(), 100, Access::remote_read);
    const uint32_t key = readable.keys().remote;
    const auto allows = [&](const Fragment& second, bool writes = false) {
        puppet.notices.clear();
        tell(puppet, rails::bytes_of(rails::AccessQuestion{
                         .writes = writes, .count = 2, .number = 7, .ranges = {{start, 1, key}, second}}));
        net->run_until([&] { return !puppet.notices.empty(); });
        const auto answer = read_as<rails::AccessAnswer>(puppet.notices.front()).value();
        EXPECT_EQ(answer.number, 7U);
        return answer.allowed;
    };
    EXPECT_TRUE(allows({start, 100, key}));
    EXPECT_FALSE(allows({start, 100, key}, true));
    EXPECT_FALSE(allows({start, 100, key + 1}));
    EXPECT_FALSE(allows({start + 1, 100, key}));
    EXPECT_FALSE(allows({start - 1, 2, key}));
    EXPECT_FALSE(allows({start + 1, UINT64_MAX, key}));
}

} // namespace
} // namespace ibx::verbs_test
