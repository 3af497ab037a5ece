// A malformed frame closes the connection that it came on, alone, with one log line.
#include <cstring>

#include "simulation/stage.h"
#include "wire/format.h"

namespace ibx::simulation {
namespace {

using Frame = std::vector<std::byte>;
using wire::Type;

// The verbs link's header.
struct LinkHeader {
    uint16_t type = 1;
    uint16_t credits = 0;
    uint32_t reserved = 0;
};

constexpr uint64_t kTag = 7;
constexpr uint64_t kHuge = uint64_t{1} << 63;
constexpr wire::Cookie kAnyCookie{1};

template <class... Parts>
Frame join(const Parts&... parts) {
    Frame frame((sizeof parts + ...));
    std::byte* next = frame.data();
    ((std::memcpy(next, &parts, sizeof parts), next += sizeof parts), ...);
    return frame;
}

template <class... Parts>
Frame offer(uint64_t length, const Parts&... descriptors) {
    return join(LinkHeader{}, wire::Envelope{{Type::message_rts, wire::kTagged}, kTag},
                wire::RemoteBuffer{kAnyCookie, length}, descriptors...);
}

Frame bare(Type type, uint16_t detail = 0, uint32_t ack = 0) {
    return join(LinkHeader{}, wire::Header{type, 0, detail, ack});
}

// The victim is connected to an offender and to a bystander, and has a receive waiting for each.
class Malformed : public testing::Test {
protected:
    Malformed() {
        exchange(offender, offender_to_victim, victim, 8);
        victims_queue_pair = queue_pair_of(victim);
        exchange(bystander, bystander.insert(victim.name()), victim, 8);
        pass(100ms);
    }

    void expect_refusal(const Frame& frame, const std::string& cause) {
        SCOPED_TRACE(cause);
        Bytes from_offender = blank(64);
        Bytes from_bystander = blank(64);
        const Operation doomed = victim.receive(from_offender, kTag, 0, to_offender);
        const Operation spared = victim.receive(from_bystander, kTag, 0, to_bystander);
        const uint32_t bystanders_queue_pair = queue_pair_of(bystander);

        const LogCapture log;
        sim::inject_frame(victims_queue_pair, frame);
        EXPECT_EQ(victim.outcome(doomed).err, EPROTO);
        pass(100ms);
        auto lines = log.lines_with(std::to_string(offender.name().port()));
        std::erase_if(lines,
                      [](const std::string& line) { return line.find("may have been lost") != line.npos; });
        ASSERT_EQ(lines.size(), 1U) << log.text();
        EXPECT_NE(lines[0].find(cause), std::string::npos) << lines[0];
        EXPECT_TRUE(is_blank(from_offender));

        bystander.finish(bystander.send(0, pattern(64, 1), kTag));
        victim.finish(spared);
        check_pattern(from_bystander, 1);
        EXPECT_EQ(queue_pair_of(bystander), bystanders_queue_pair);
        for (const std::string& connection : connections_of(victim))
            EXPECT_NE(field(connection, "queue_pair"), victims_queue_pair);
        reconnect();
    }

    void reconnect() {
        exchange(offender, offender_to_victim, victim, 8);
        pass(100ms);
        for (const sim::QueuePairInfo& pair : sim::queue_pairs()) {
            if (pair.peer == queue_pair_of(offender)) victims_queue_pair = pair.number;
        }
    }

    Stage stage;
    Node victim;
    Node offender;
    Node bystander;
    fi_addr_t to_offender = victim.insert(offender.name());
    fi_addr_t to_bystander = victim.insert(bystander.name());
    fi_addr_t offender_to_victim = offender.insert(victim.name());
    uint32_t victims_queue_pair = 0;
};

TEST_F(Malformed, ShortFrames) {
    expect_refusal({}, "shorter than its header");
    expect_refusal(Frame(7, std::byte{1}), "shorter than its header");
    expect_refusal(join(LinkHeader{}), "too short");
    for (const Type type :
         {Type::eager, Type::eager_head, Type::message_rts, Type::write, Type::write_rts, Type::read,
          Type::read_rts, Type::atomic, Type::cts, Type::data, Type::source_fin, Type::fin}) {
        expect_refusal(bare(type), "too short");
    }
    expect_refusal(offer(16, wire::Descriptor{1, 2}, wire::Extent{4096, 8}), "too short");
}

TEST_F(Malformed, AFrameLongerThanTheBuffer) { expect_refusal(Frame(1 << 16), "longer than agreed"); }

TEST_F(Malformed, UnknownTypes) {
    expect_refusal(join(LinkHeader{.type = 99}), "unknown type");
    expect_refusal(bare(Type{0}), "unknown type");
    expect_refusal(bare(Type{200}), "unknown type");
    expect_refusal(bare(Type::disconnect, 99), "unknown");
}

TEST_F(Malformed, LeavingWithNoAgreement) {
    expect_refusal(bare(Type::disconnect, uint16_t(wire::Disconnect::leave)), "no agreement");
}

TEST_F(Malformed, FragmentCounts) {
    const std::array<wire::Extent, 8> eight{{{1, 1}, {1, 1}, {1, 1}, {1, 1}, {1, 1}, {1, 1}, {1, 1}, {1, 1}}};
    expect_refusal(offer(8, wire::Descriptor{1, 0}), "no fragments");
    expect_refusal(offer(9, wire::Descriptor{1, 9}, eight, eight[0]), "too many fragments");
    expect_refusal(offer(9, wire::Descriptor{1, 8}, eight, wire::Descriptor{2, 1}, eight[0]),
                   "too many fragments");
    expect_refusal(join(LinkHeader{}, wire::Write{{Type::write, 0, 9}}), "too many targets");
}

TEST_F(Malformed, LengthsThatOverflow) {
    expect_refusal(offer(kHuge), "longer than the largest message");
    expect_refusal(offer(0, wire::Descriptor{1, 2}, wire::Extent{1, kHuge}, wire::Extent{1, kHuge}),
                   "add up");
    expect_refusal(offer(8, wire::Descriptor{1, 1}, wire::Extent{~uint64_t{3}, 8}), "wraps around");
    expect_refusal(offer(8, wire::Descriptor{1, 1}, wire::Extent{4096, 9}), "do not add up");
    expect_refusal(join(LinkHeader{}, wire::EagerHead{{{Type::eager_head}}, kHuge}), "wrong length");
    expect_refusal(
        join(LinkHeader{}, wire::Write{{Type::write, 0, 2}}, wire::Target{0, kHuge}, wire::Target{0, kHuge}),
        "add up");
}

TEST_F(Malformed, TooManyCredits) {
    expect_refusal(join(LinkHeader{.credits = 0xffff}, wire::Header{Type::ack}), "more credits");
    expect_refusal(join(LinkHeader{.type = 2, .credits = 0xffff}), "too many credits");
}

TEST_F(Malformed, AnswersToNothing) {
    expect_refusal(bare(Type::ack, 0, 5), "were not sent");
    expect_refusal(bare(Type::nack, 1), "refuses nothing");
    expect_refusal(join(LinkHeader{}, wire::Header{Type::eager_tail}, kTag), "does not fit");
}

TEST_F(Malformed, WordsOutOfTurn) {
    expect_refusal(bare(Type::flushed), "not asked for");
    expect_refusal(bare(Type::tally), "too short");
    // The last connection's end has been settled on this one already.
    expect_refusal(join(LinkHeader{}, wire::Tally{{Type::tally}}), "out of place");
}

// Two of the offender's messages turn into grants on their way. It never sees the data, so the offer stays
// open.
TEST_F(Malformed, ASecondGrantForOneOffer) {
    wire::Cookie cookie{};
    sim::on_frame([&](sim::Frame& frame) {
        Frame& bytes = frame.bytes;
        const Type type = bytes.size() > sizeof(LinkHeader) ? Type(bytes[sizeof(LinkHeader)]) : Type{};
        if (type == Type::message_rts)
            std::memcpy(&cookie, &bytes[sizeof(LinkHeader) + sizeof(wire::Envelope)], sizeof cookie);
        if (type == Type::data) bytes[sizeof(LinkHeader)] = std::byte(Type::ack);
        if (type != Type::eager) return;
        const Frame grant = join(wire::Reference{{Type::cts}, cookie}, wire::RemoteBuffer{kAnyCookie, 8});
        bytes.resize(sizeof(LinkHeader));
        bytes.insert(bytes.end(), grant.begin(), grant.end());
    });
    const Bytes message = pattern(kMiB, 2);
    const Operation unmatched = victim.send(to_offender, message, kTag);
    const LogCapture log;
    for (int grants = 0; grants < 2; ++grants) {
        pass(100ms);
        offender.inject(offender_to_victim, {}, 0);
    }
    pass(100ms);
    sim::on_frame({});
    EXPECT_EQ(victim.statistic("copied_bytes"), 8U);
    ASSERT_TRUE(victim.has_finished(unmatched));
    EXPECT_EQ(victim.outcome(unmatched).err, EPROTO);
    EXPECT_EQ(log.lines_with("granted twice").size(), 1U);
}

// The finished transfer's record is in use again, in the same state, so only its generation tells them apart.
TEST_F(Malformed, AStaleCookie) {
    Frame done;
    sim::on_frame([&](sim::Frame& frame) {
        const bool is_done =
            frame.bytes.size() > sizeof(LinkHeader) && Type(frame.bytes[sizeof(LinkHeader)]) == Type::fin;
        if (is_done) done = frame.bytes;
    });
    exchange(victim, to_offender, offender, kMiB);
    sim::on_frame({});
    ASSERT_FALSE(done.empty());
    std::memcpy(done.data(), join(LinkHeader{}).data(), sizeof(LinkHeader));

    const Bytes message = pattern(kMiB, 2);
    const Operation unmatched = victim.send(to_offender, message, kTag);
    pass(100ms);
    expect_refusal(done, "cookie is stale");
    EXPECT_EQ(victim.outcome(unmatched).err, EPROTO);
    expect_refusal(join(LinkHeader{}, wire::Reference{{Type::data}, wire::Cookie{~uint64_t{0}}}),
                   "cookie is stale");
}

} // namespace
} // namespace ibx::simulation
