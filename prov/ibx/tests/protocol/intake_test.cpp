// An index of a scalable endpoint tells its peers whether it takes requests, and they keep to that.

#include "session/intake.h"

#include "rig.h"
#include "session/dormancy.h"
#include "session/tally.h"
#include "worker/closing.h"

namespace ibx {
namespace {

using wire::IntakeWord;

Settings with_short_close() {
    Settings settings = Settings::defaults();
    settings.close_timeout = std::chrono::milliseconds(20);
    return settings;
}

class Intakes : public Scripted {
protected:
    Intakes() : Scripted(with_short_close()) { set_token(peer, Token{1}); }

    void hear_word(IntakeWord word) { hear(wire::Header{wire::Type::intake, 0, uint16_t(word)}); }
    bool has_said(IntakeWord word) {
        const auto header = last_said<wire::Header>();
        return header.type == wire::Type::intake && header.detail == uint16_t(word);
    }
    // The rig's `peer` is gone afterwards.
    void fall_dormant() {
        try_to_confirm_tally(peer);
        for (int sweep = 0; sweep < 3 && !peers.all.empty(); ++sweep) try_to_fall_dormant(peer);
        ASSERT_TRUE(peers.all.empty());
    }
};

TEST_F(Intakes, ARefusalOutlastsDormancy) {
    connect();
    hear_word(IntakeWord::closed);
    EXPECT_TRUE(has_said(IntakeWord::stopped));
    fall_dormant();
    inject(address, 1);
    EXPECT_TRUE(has_said(IntakeWord::stopped));
    EXPECT_FALSE(queue.empty());

    hear_word(IntakeWord::open);
    inject(address, 1);
    EXPECT_EQ(last_said<wire::Header>().type, wire::Type::eager);
}

TEST_F(Intakes, ADormantPeerIsToldOfTheCloseAndIsLostIfItDoesNotAnswer) {
    peers.intake = Intake::open;
    connect();
    EXPECT_TRUE(has_said(IntakeWord::open));
    fall_dormant();
    close_intake(*endpoint);
    EXPECT_TRUE(has_said(IntakeWord::closed));
    EXPECT_EQ(peers.counts.peers_lost, 1U);
}

TEST_F(Intakes, AWordOutOfTurnEndsTheConnection) {
    for (const IntakeWord word : {IntakeWord::open, IntakeWord::stopped, IntakeWord{99}}) {
        connect();
        ASSERT_TRUE(peer.is_up());
        hear_word(word);
        EXPECT_FALSE(peer.is_up());
    }
}

} // namespace
} // namespace ibx
