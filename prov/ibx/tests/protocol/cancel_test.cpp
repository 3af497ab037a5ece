// Cancelling a large send, when the peer's answers come in an awkward order.

#include "protocol/cancel.h"

#include "rig.h"
#include "session/dialling.h"

namespace ibx {
namespace {

using Cancel = Scripted;

TEST_F(Cancel, KeepsItsDeadlineUntilAFlushThatFollowedItIsAnswered) {
    dial(peer);
    come_up();
    int context = 0;
    ASSERT_TRUE(post_send(peer, {}, {FI_SEND | FI_TAGGED | FI_MATCH_COMPLETE, 1, 0, &context}));
    ASSERT_TRUE(post_send(peer, {}, {FI_SEND | FI_TAGGED | FI_FENCE, 2}));
    ASSERT_EQ(last_said<wire::Header>().type, wire::Type::flush);

    cancel(endpoint, &context);
    hear(wire::Header{wire::Type::flushed});
    EXPECT_TRUE(peer.session.withdrawing);
    hear(wire::Header{wire::Type::flushed});
    EXPECT_FALSE(peer.session.withdrawing);
}

} // namespace
} // namespace ibx
