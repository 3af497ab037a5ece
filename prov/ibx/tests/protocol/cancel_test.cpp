// Cancelling a large send, when the peer's answers come in an awkward order.

#include "protocol/cancel.h"

#include "rig.h"

namespace ibx {
namespace {

using Cancel = Scripted;

TEST_F(Cancel, KeepsItsDeadlineUntilAFlushThatFollowedItIsAnswered) {
    connect();
    int context = 0;
    post_send(peer, {}, {FI_SEND | FI_TAGGED | FI_MATCH_COMPLETE, 1, 0, &context});
    post_send(peer, {}, {FI_SEND | FI_TAGGED | FI_FENCE, 2});
    ASSERT_EQ(last_said<wire::Header>().type, wire::Type::flush);

    cancel(endpoint->matcher, &context);
    hear(wire::Header{wire::Type::flushed});
    EXPECT_TRUE(peer.session.flow.cancel_deadline);
    hear(wire::Header{wire::Type::flushed});
    EXPECT_FALSE(peer.session.flow.cancel_deadline);
}

} // namespace
} // namespace ibx
