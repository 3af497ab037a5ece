// Each side of a rendezvous by itself, frame by frame, and the choice of protocol.

#include "protocol/rendezvous.h"

#include "protocol/rma.h"
#include "rig.h"

namespace ibx {
namespace {

using fuzz::ScriptedDevice;
using wire::Type;

constexpr wire::Cookie kTheirCookie{77};
constexpr uint64_t kTheirAddress = 4096;
constexpr uint32_t kTheirKey = 33;
constexpr uint64_t kRtsTag = 5;

// It must come before the rig among a fixture's bases.
struct WithRegistration {
    WithRegistration() { ScriptedDevice::needs_registration = true; }
    ~WithRegistration() { ScriptedDevice::needs_registration = ScriptedDevice::refuses_registration = false; }
};

class Rendezvous : WithRegistration, public Scripted {
protected:
    using Block = std::array<uint64_t, 16>; // above the scripted link's limit for zero copy

    // The scripted device caches nothing, so without a limit it would copy so little.
    static Settings registering() {
        Settings settings = Settings::defaults();
        settings.direct_limit = 64;
        return settings;
    }

    explicit Rendezvous(const Settings& settings = registering()) : Scripted(settings) { connect(); }

    Buffer buffer() { return {&memory, sizeof memory, nullptr}; }

    // What follows the opening of the last frame.
    template <typename Opening>
    RemoteBuffer last_described(Type type) {
        EXPECT_EQ(last_said<wire::Header>().type, type);
        return RemoteBuffer::read(FrameReader(link.last_frame().subspan(sizeof(Opening))));
    }

    RemoteBuffer send() {
        post_send(peer, buffer(),
                  {FI_SEND | FI_TAGGED | FI_COMPLETION | FI_MATCH_COMPLETE, kRtsTag, 0, this});
        return last_described<wire::Envelope>(Type::message_rts);
    }

    void hear_with_memory(const auto& opening) {
        hear(opening, wire::RemoteBuffer{kTheirCookie, sizeof memory}, wire::Descriptor{kTheirKey, 1},
             wire::Extent{kTheirAddress, sizeof memory});
    }
    void hear_rts() { hear_with_memory(wire::Envelope{{Type::message_rts, wire::kTagged}, kRtsTag}); }

    void finish_transfer(int error) {
        link.finish_transfer(error);
        progress();
    }

    void expect_fin(wire::Status status) {
        const auto fin = last_said<wire::Reference>();
        EXPECT_EQ(fin.header.type, Type::fin);
        EXPECT_EQ(fin.header.detail, uint16_t(status));
        EXPECT_EQ(fin.cookie, kTheirCookie);
    }

    void expect_data_by_frames() {
        const RemoteBuffer cts = last_described<wire::Reference>(Type::cts);
        EXPECT_EQ(cts.fragment_count, 0U);
        hear(wire::Reference{{Type::data}, cts.cookie}, Block{9, 8, 7});
        EXPECT_EQ(completion().len, sizeof memory);
        EXPECT_EQ(memory, (Block{9, 8, 7}));
        expect_fin(wire::Status::ok);
    }

    Block memory{1, 2, 3};
};

TEST_F(Rendezvous, IsChosenAboveTheEagerLimitForAMatchAndUnderBackpressure) {
    const size_t one_frame = link.traits.stream_frame - sizeof(wire::Envelope),
                 limit = link.traits.eager_limit;
    EXPECT_EQ(choose_protocol(peer, one_frame, 0), Protocol::eager);
    EXPECT_EQ(peer.session.express_limit, one_frame + 1);
    EXPECT_EQ(choose_protocol(peer, one_frame + 1, 0), Protocol::segmented);
    EXPECT_EQ(choose_protocol(peer, limit, 0), Protocol::segmented);
    EXPECT_EQ(choose_protocol(peer, limit + 1, 0), Protocol::rendezvous);
    EXPECT_EQ(choose_protocol(peer, 0, FI_MATCH_COMPLETE), Protocol::rendezvous);

    hear(wire::Header{Type::backpressure, 0, uint16_t(wire::Backpressure::envelopes_only)});
    EXPECT_EQ(choose_protocol(peer, kInjectSize, 0), Protocol::eager);
    EXPECT_EQ(choose_protocol(peer, kInjectSize + 1, 0), Protocol::rendezvous);
}

TEST_F(Rendezvous, OnlyAMessageOfManyFramesTakesTheLargest) {
    link.traits.stream_frame = 16448;
    link.traits.max_frame = 32768;
    EXPECT_EQ(link.traits.piece_size(131071, 16), 16432U);
    EXPECT_EQ(link.traits.piece_size(131072, 16), 32704U);
    link.traits.max_frame = link.traits.stream_frame;
    EXPECT_EQ(link.traits.piece_size(131072, 16), 16432U);
}

TEST_F(Rendezvous, TheSourceNamesItsMemoryAndEndsWithTheFin) {
    const RemoteBuffer rts = send();
    ASSERT_EQ(rts.fragment_count, 1U);
    EXPECT_EQ(rts.fragments[0].address, reinterpret_cast<uintptr_t>(&memory));
    EXPECT_EQ(rts.fragments[0].key, ScriptedDevice::kKeys.remote);
    EXPECT_TRUE(queue.empty());
    hear(wire::Reference{{Type::fin}, rts.cookie});
    EXPECT_EQ(completion().op_context, this);
}

TEST_F(Rendezvous, ASourceThatCannotRegisterNamesNothingAndStreams) {
    ScriptedDevice::refuses_registration = true;
    const RemoteBuffer rts = send();
    EXPECT_EQ(rts.fragment_count, 0U);
    hear_with_memory(wire::Reference{{Type::cts}, rts.cookie}); // nor can it register for the WRITE
    EXPECT_EQ(link.open_transfer(), nullptr);
    FrameReader data(link.last_frame());
    EXPECT_EQ(data.take<wire::Reference>().header.type, Type::data);
    EXPECT_EQ(data.take<Block>(), memory);
    EXPECT_TRUE(queue.empty());
    hear(wire::Reference{{Type::fin}, rts.cookie});
    EXPECT_EQ(completion().op_context, this);
}

TEST_F(Rendezvous, ACtsThatNamesMemoryIsWrittenTo) {
    hear_with_memory(wire::Reference{{Type::cts}, send().cookie});
    ASSERT_NE(link.open_transfer(), nullptr);
    EXPECT_EQ(link.open_transfer()->direction, Transfer::Direction::write);
    finish_transfer(0);
    EXPECT_EQ(last_said<wire::Header>().type, Type::source_fin);
}

TEST_F(Rendezvous, ASecondCtsIsAViolation) {
    const wire::Reference cts{{Type::cts}, send().cookie};
    for (int count = 0; count < 2; ++count) hear(cts, wire::RemoteBuffer{kTheirCookie, sizeof memory});
    EXPECT_EQ(queue.take_error().code, EPROTO);
}

TEST_F(Rendezvous, TheSinkReadsOnlyOnceItHasAReceiveAndThenSendsTheFin) {
    hear_rts();
    EXPECT_EQ(link.open_transfer(), nullptr);
    receive(this, kRtsTag, buffer());
    const Transfer* read = link.open_transfer();
    ASSERT_NE(read, nullptr);
    EXPECT_EQ(read->direction, Transfer::Direction::read);
    EXPECT_EQ(read->local[0].key, ScriptedDevice::kKeys.local);
    EXPECT_EQ(read->remote[0].key, kTheirKey);
    EXPECT_TRUE(queue.empty());
    finish_transfer(0);
    EXPECT_EQ(completion().len, sizeof memory);
    expect_fin(wire::Status::ok);
}

TEST_F(Rendezvous, ASinkThatCannotRegisterAsksForFrames) {
    ScriptedDevice::refuses_registration = true;
    receive(this, kRtsTag, buffer());
    hear_rts();
    expect_data_by_frames();
}

TEST_F(Rendezvous, SoDoesOneWhoseLinkCannotReachTheMemory) {
    receive(this, kRtsTag, buffer());
    hear_rts();
    finish_transfer(FI_EOPNOTSUPP);
    expect_data_by_frames();
}

TEST_F(Rendezvous, ARefusedReadFailsBothSides) {
    receive(this, kRtsTag, buffer());
    hear_rts();
    finish_transfer(FI_EACCES);
    EXPECT_EQ(queue.take_error().code, FI_EACCES);
    expect_fin(wire::Status::failed);
}

TEST_F(Rendezvous, AFinThatFindsNoRoomWaitsButTheReceiveDoesNot) {
    receive(this, kRtsTag, buffer());
    hear_rts();
    link.room = 0;
    finish_transfer(0);
    EXPECT_EQ(completion().op_context, this);
    EXPECT_NE(last_said<wire::Header>().type, Type::fin);
    link.room = 1;
    link.deliver(LinkEvent::Kind::writable);
    progress();
    expect_fin(wire::Status::ok);
}

// One-sided requests whose memory the cache does not keep.
class BouncedRma : public Rendezvous {
protected:
    static constexpr size_t kHalf = 2 * kMinFrame;

    BouncedRma() : Rendezvous(Settings::defaults()) {
        peer.session.flow.one_sided = link.traits.checks_keys = true;
    }

    Transfer& start(uint64_t direction) {
        Buffer parts(bytes.data(), 100, nullptr);
        parts.append(bytes.data() + 100, bytes.size() - 100, nullptr);
        const Target target{kTheirAddress, bytes.size(), Regions::kHasAdapterKey | kTheirKey};
        post_rma(peer, parts,
                 {.flags = FI_RMA | FI_COMPLETION | direction, .context = this, .targets = {&target, 1}});
        return const_cast<Transfer&>(*link.open_transfer());
    }
    static std::byte* local_side(const Transfer& transfer) {
        return reinterpret_cast<std::byte*>(transfer.local[0].address);
    }

    std::vector<std::byte> bytes = std::vector(2 * kHalf, std::byte{1});
};

TEST_F(BouncedRma, AReadThatFailsLeavesTheBufferAlone) {
    std::fill_n(local_side(start(FI_READ)), bytes.size(), std::byte{2});
    finish_transfer(FI_EACCES);
    EXPECT_EQ(queue.take_error().code, FI_EACCES);
    EXPECT_EQ(bytes, std::vector(2 * kHalf, std::byte{1}));
}

TEST_F(BouncedRma, AReadThatTheLinkGivesBackLandsInTheApplicationsBuffer) {
    ASSERT_NE(local_side(start(FI_READ)), bytes.data());
    finish_transfer(FI_EOPNOTSUPP);
    FrameReader request(link.last_frame());
    EXPECT_EQ(request.take<wire::Header>().type, Type::read);
    const auto cookie = request.take<wire::Cookie>();
    std::array<std::byte, kHalf / 4> piece;
    piece.fill(std::byte{3});
    for (int count = 0; count < 8; ++count) hear(wire::Reference{{Type::data}, cookie}, piece);
    EXPECT_EQ(completion().op_context, this);
    EXPECT_EQ(bytes, std::vector(2 * kHalf, std::byte{3}));
}

TEST_F(BouncedRma, TheRestOfAWriteOutlivesItsBounceBuffer) {
    bytes.back() = std::byte{7};
    Transfer& write = start(FI_WRITE);
    std::byte* const bounce_buffer = local_side(write);
    ASSERT_NE(bounce_buffer, bytes.data());
    for (Fragment* side : {write.local, write.remote}) select_range({side, 1}, bytes.size() - 1, 1, side);
    link.room = 0;
    finish_transfer(FI_EOPNOTSUPP);
    std::fill_n(bounce_buffer, bytes.size(), std::byte{0}); // as its next user would
    link.room = 1;
    link.deliver(LinkEvent::Kind::writable);
    progress();
    EXPECT_EQ(last_said<wire::Header>().type, Type::write);
    EXPECT_EQ(link.last_frame().back(), std::byte{7});
}

} // namespace
} // namespace ibx
