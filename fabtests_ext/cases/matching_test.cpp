// Which receive gets which message: tags, sources, peeking, cancelling and truncation.
#include "cases/common.h"

namespace ibx::test {
namespace {

IBX_SUITE_ON_EITHER_TYPE(Matching);

Completion probe(Node& node, Operation context, uint64_t tag, uint64_t flags, Buffer buffer = {},
                 fi_addr_t from = FI_ADDR_UNSPEC) {
    const iovec piece{buffer.data(), buffer.size()};
    const fi_msg_tagged request{
        &piece, node.descriptors(buffer), buffer.empty() ? 0U : 1U, from, tag, 0, context, 0};
    post([&] { return fi_trecvmsg(node.ep(), &request, flags | FI_COMPLETION); });
    return node.outcome(context);
}

TEST_P(Matching, PostingOrderHoldsBetweenExactTagsAndWildcards) {
    Pair pair(with());
    uint8_t got[4]{};
    const Operation receives[] = {
        pair.b.receive({&got[0], 1}, 0x10, 0x0F), pair.b.receive({&got[1], 1}, 0x11),
        pair.b.receive({&got[2], 1}, 0, kAnyTag), pair.b.receive({&got[3], 1}, 0x11)};
    for (uint8_t number = 0; number < 4; ++number) pair.a.inject(pair.to_b, bytes_of(number), 0x11);
    for (uint8_t number = 0; number < 4; ++number) {
        EXPECT_EQ(pair.b.finish(receives[number]).tag, 0x11U);
        EXPECT_EQ(got[number], number);
    }
}

TEST_P(Matching, IgnoredBitsAreMaskedOnBothSides) {
    Pair pair(with());
    Operation received = pair.b.receive({}, 0x8000'0000'0000'00FF, 0xF0);
    pair.a.inject(pair.to_b, {}, 0x0F);
    pair.a.inject(pair.to_b, {}, 0x8000'0000'0000'003F);
    EXPECT_EQ(pair.b.finish(received).tag, 0x8000'0000'0000'003F);
}

TEST_P(Matching, ASmallMessageDoesNotOvertakeALargeOne) {
    Pair pair(with());
    const Payload large(kLarge, 1);
    Operation sent = pair.a.send(pair.to_b, large, 1);
    pair.a.inject(pair.to_b, {}, 1);
    pair.a.inject(pair.to_b, {}, 2);
    pair.b.await_arrival(2);
    Payload buffer(kLarge);
    EXPECT_EQ(finish_both(pair, sent, pair.b.receive(buffer, 1)).len, kLarge);
    EXPECT_EQ(pair.b.finish(pair.b.receive(buffer, 1)).len, 0U);
}

TEST_P(Matching, TaggedAndUntaggedMessagesNeverMeet) {
    Pair pair(with());
    Operation any_tag = pair.b.receive({}, 0, kAnyTag);
    post([&] { return fi_inject(pair.a.ep(), "x", 1, pair.to_b); });
    pair.a.inject(pair.to_b, {}, 5);
    EXPECT_EQ(pair.b.finish(any_tag).tag, 5U);
    char letter = 0;
    check(fi_recv(pair.b.ep(), &letter, 1, nullptr, FI_ADDR_UNSPEC, &letter));
    pair.b.finish(&letter);
    EXPECT_EQ(letter, 'x');
}

TEST_P(Matching, APeekThatMissesIsAnErrorEntryAndLeavesNothingPosted) {
    Pair pair(with());
    EXPECT_EQ(probe(pair.b, pair.b.operation(), 1, FI_PEEK).err, FI_ENOMSG);
    EXPECT_EQ(probe(pair.b, pair.b.operation(), 1, FI_PEEK | FI_CLAIM).err, FI_ENOMSG);
    pair.a.inject(pair.to_b, {}, 1);
    pair.b.finish(pair.b.receive({}, 1));
    expect_quiet(pair.b);
}

TEST_P(Matching, APeekDescribesTheMessageAndLeavesIt) {
    Pair pair(with());
    for (const size_t size : {kSmall, kLarge}) {
        Payload message(size, 1);
        post([&] {
            return fi_tsenddata(pair.a.ep(), message.data(), size, pair.a.descriptor(message), 77, pair.to_b,
                                9, &message);
        });
        const Completion entry = pair.b.await_arrival(9);
        EXPECT_EQ(entry.len, size);
        EXPECT_EQ(entry.tag, 9U);
        EXPECT_EQ(entry.data, 77U);
        EXPECT_NE(entry.flags & FI_REMOTE_CQ_DATA, 0U);
        Payload buffer(size);
        finish_both(pair, &message, pair.b.receive(buffer, 9));
        check_pattern(buffer, 1);
    }
}

TEST_P(Matching, AClaimedMessageGoesOnlyToItsClaimant) {
    Pair pair(with());
    for (const size_t size : {kSmall, 20 * kKiB, kLarge}) {
        const Payload message(size, 1);
        Operation sent = pair.a.send(pair.to_b, message, 1);
        pair.b.await_arrival(1);
        Operation claim = pair.b.operation();
        EXPECT_EQ(probe(pair.b, claim, 1, FI_PEEK | FI_CLAIM).len, size);
        EXPECT_EQ(probe(pair.b, pair.b.operation(), 1, FI_PEEK).err, FI_ENOMSG);

        pair.a.inject(pair.to_b, {}, 1);
        EXPECT_EQ(pair.b.finish(pair.b.receive({}, 1)).len, 0U);

        // Open MPI gives no tag and address 0 here.
        Payload buffer(size);
        const Completion entry = probe(pair.b, claim, 0, FI_CLAIM, buffer, 0);
        EXPECT_EQ(entry.err, 0);
        EXPECT_EQ(entry.len, size);
        EXPECT_EQ(entry.tag, 1U);
        check_pattern(buffer, 1);
        pair.a.finish(sent);
    }
}

TEST_P(Matching, ADiscardedMessageIsGoneAndItsSendCompletes) {
    Pair pair(with());
    for (const size_t size : {kSmall, 20 * kKiB, kLarge}) {
        for (const bool claim_first : {false, true}) {
            const Payload message(size, 1);
            Operation sent = pair.a.send(pair.to_b, message, 1);
            pair.b.await_arrival(1);
            Operation context = pair.b.operation();
            if (claim_first) check(-probe(pair.b, context, 1, FI_PEEK | FI_CLAIM).err);
            EXPECT_EQ(probe(pair.b, context, 1, FI_DISCARD | (claim_first ? FI_CLAIM : FI_PEEK)).err, 0);
            pair.a.finish(sent);
            EXPECT_EQ(probe(pair.b, context, 1, FI_PEEK).err, FI_ENOMSG);
        }
    }
    pair.warm_up();
    EXPECT_EQ(pair.b.statistic("unexpected_bytes"), 0U);
}

void try_truncation(Pair& pair, size_t size, size_t room, bool posted_early) {
    SCOPED_TRACE(testing::Message() << size << " bytes into " << room
                                    << (posted_early ? ", early" : ", late"));
    Payload message(size, 1);
    Payload buffer(size);
    const auto receive = [&] { return pair.b.receive(Buffer(buffer).first(room), 6); };
    Operation received = posted_early ? receive() : nullptr;
    post([&] {
        return fi_tsenddata(pair.a.ep(), message.data(), size, pair.a.descriptor(message), 42, pair.to_b, 6,
                            &message);
    });
    if (!posted_early) {
        pair.b.await_arrival(6);
        received = receive();
    }
    const Completion entry = pair.b.outcome(received);
    EXPECT_EQ(entry.err, FI_ETRUNC);
    EXPECT_EQ(entry.len, room);
    EXPECT_EQ(entry.olen, size - room);
    EXPECT_EQ(entry.tag, 6U);
    EXPECT_EQ(entry.data, 42U);
    EXPECT_EQ(entry.flags & (FI_TAGGED | FI_RECV), FI_TAGGED | FI_RECV);
    pair.a.finish(&message);
    check_pattern(View(buffer).first(room), 1);
    EXPECT_TRUE(is_blank(View(buffer).subspan(room)));
    pair.warm_up();
}

// https://github.com/ofiwg/libfabric/issues/8274
TEST(Field, TruncationIsReportedAndLaterTrafficFlows) {
    for (const char* method : {"read", "write", "copy"}) {
        const Setting rendezvous("FI_IBX_RENDEZVOUS", method);
        Pair pair;
        for (const size_t size : {size_t{8}, 20 * kKiB, kLarge})
            for (const size_t room : {size_t{0}, size / 2, size - 1})
                for (const bool posted_early : {true, false}) try_truncation(pair, size, room, posted_early);
    }
}

// https://github.com/ofiwg/libfabric/issues/7795
TEST(Field, CancellingEndsOnlyAReceiveThatStillWaits) {
    Pair pair;
    const auto cancel = [&](Operation operation) {
        const ssize_t result = fi_cancel(&pair.b.ep()->fid, operation);
        EXPECT_TRUE(result == 0 || result == -FI_ENOENT) << result;
    };
    Payload buffer(kLarge);
    for (const uint64_t ignore : {uint64_t{0}, kAnyTag}) {
        Operation waiting = pair.b.receive(buffer, 1, ignore);
        EXPECT_EQ(fi_cancel(&pair.b.ep()->fid, waiting), 0);
        EXPECT_EQ(pair.b.outcome(waiting).err, FI_ECANCELED);
    }
    check(fi_recv(pair.b.ep(), buffer.data(), kLarge, pair.b.descriptor(buffer), FI_ADDR_UNSPEC, &buffer));
    cancel(&buffer);
    EXPECT_EQ(pair.b.outcome(&buffer).err, FI_ECANCELED);

    const Payload message(kLarge, 1);
    Operation sent = pair.a.send(pair.to_b, message, 1);
    pair.b.await_arrival(1);
    EXPECT_TRUE(is_blank(buffer));
    Operation matched = pair.b.receive(buffer, 1);
    cancel(matched);
    finish_both(pair, sent, matched);
    check_pattern(buffer, 1);

    cancel(matched);
    cancel(pair.b.operation());
    expect_quiet(pair.b);
}

struct Sources : testing::Test {
    Node receiver, first, second;
    fi_addr_t from_first = receiver.insert(first.name());
    fi_addr_t first_to_receiver = first.insert(receiver.name());
    fi_addr_t second_to_receiver = second.insert(receiver.name());
};

TEST_F(Sources, ADirectedReceiveTakesOnlyItsPeersMessages) {
    const fi_addr_t from_second = receiver.insert(second.name());
    Operation directed = receiver.receive({}, 1, 0, from_second);
    first.inject(first_to_receiver, {}, 1);
    EXPECT_EQ(receiver.await_arrival(1).source, from_first);
    EXPECT_EQ(probe(receiver, receiver.operation(), 1, FI_PEEK, {}, from_second).err, FI_ENOMSG);
    EXPECT_FALSE(receiver.has_finished(directed));
    second.inject(second_to_receiver, {}, 1);
    EXPECT_EQ(receiver.finish(directed).source, from_second);
    EXPECT_EQ(receiver.finish(receiver.receive({}, 1, 0, from_first)).source, from_first);
}

TEST_F(Sources, AStrangersMessageHasNoSource) {
    second.inject(second_to_receiver, {}, 1);
    EXPECT_EQ(receiver.finish(receiver.receive({}, 1)).source, FI_ADDR_NOTAVAIL);
}

TEST_F(Sources, AMessageThatCameBeforeItsSendersAddressCanBeAskedFor) {
    second.inject(second_to_receiver, {}, 1);
    receiver.await_arrival(1);
    const fi_addr_t from_second = receiver.insert(second.name());
    EXPECT_EQ(receiver.finish(receiver.receive({}, 1, 0, from_second)).source, from_second);
}

TEST_F(Sources, WithoutTheCapabilityTheSourceIsIgnored) {
    const Info hints = hints_for({});
    hints->caps &= ~FI_DIRECTED_RECV;
    Node undirected(std::make_shared<Domain>(first_info(hints.get())), {});
    Operation received = undirected.receive({}, 1, 0, undirected.insert(second.name()));
    first.inject(first.insert(undirected.name()), {}, 1);
    undirected.finish(received);
}

} // namespace
} // namespace ibx::test
