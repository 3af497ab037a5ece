// Every way to send and receive a message.
#include "cases/common.h"

namespace ibx::test {
namespace {

IBX_SUITE_ON_EITHER_TYPE(Messages);

constexpr uint64_t kTag = 0xF00D'0000'0000'BEEF;
constexpr uint64_t kData = 0x8877'6655'4433'2211;

// One message's worth of arguments, from which each call takes what it needs.
struct Call {
    fid_ep* ep;
    fi_addr_t peer;
    Buffer whole;
    const Scattered& pieces;
    Operation context;
    void* descriptor;
    void** descriptors;

    [[nodiscard]] fi_msg plain() const {
        return {pieces.iov(), descriptors, pieces.count(), peer, context, kData};
    }
    [[nodiscard]] fi_msg_tagged tagged() const {
        return {pieces.iov(), descriptors, pieces.count(), peer, kTag, 0, context, kData};
    }
};

enum Trait : unsigned { kTagged = 1, kWithData = 2, kSilent = 4, kScatters = 8 };

struct Variant {
    const char* name;
    unsigned traits;
    ssize_t (*call)(const Call&);

    [[nodiscard]] bool has(Trait trait) const { return (traits & trait) != 0; }
};

// clang-format off
const Variant kSends[] = {
    {"fi_send", 0, [](const Call& c) {
        return fi_send(c.ep, c.whole.data(), c.whole.size(), c.descriptor, c.peer, c.context); }},
    {"fi_sendv", 0, [](const Call& c) {
        return fi_sendv(c.ep, c.pieces.iov(), c.descriptors, c.pieces.count(), c.peer, c.context); }},
    {"fi_sendmsg", kWithData, [](const Call& c) {
        const fi_msg message = c.plain();
        return fi_sendmsg(c.ep, &message, FI_REMOTE_CQ_DATA); }},
    {"fi_senddata", kWithData, [](const Call& c) {
        return fi_senddata(c.ep, c.whole.data(), c.whole.size(), c.descriptor, kData, c.peer, c.context); }},
    {"fi_inject", kSilent, [](const Call& c) {
        return fi_inject(c.ep, c.whole.data(), c.whole.size(), c.peer); }},
    {"fi_injectdata", kSilent | kWithData, [](const Call& c) {
        return fi_injectdata(c.ep, c.whole.data(), c.whole.size(), kData, c.peer); }},
    {"fi_tsend", kTagged, [](const Call& c) {
        return fi_tsend(c.ep, c.whole.data(), c.whole.size(), c.descriptor, c.peer, kTag, c.context); }},
    {"fi_tsendv", kTagged, [](const Call& c) {
        return fi_tsendv(c.ep, c.pieces.iov(), c.descriptors, c.pieces.count(), c.peer, kTag, c.context); }},
    {"fi_tsendmsg", kTagged, [](const Call& c) {
        const fi_msg_tagged message = c.tagged();
        return fi_tsendmsg(c.ep, &message, 0); }},
    {"fi_tsenddata", kTagged | kWithData, [](const Call& c) {
        return fi_tsenddata(c.ep, c.whole.data(), c.whole.size(), c.descriptor, kData, c.peer, kTag,
                            c.context); }},
    {"fi_tinject", kTagged | kSilent, [](const Call& c) {
        return fi_tinject(c.ep, c.whole.data(), c.whole.size(), c.peer, kTag); }},
    {"fi_tinjectdata", kTagged | kSilent | kWithData, [](const Call& c) {
        return fi_tinjectdata(c.ep, c.whole.data(), c.whole.size(), kData, c.peer, kTag); }},
};

const Variant kReceives[] = {
    {"fi_recv", 0, [](const Call& c) {
        return fi_recv(c.ep, c.whole.data(), c.whole.size(), c.descriptor, c.peer, c.context); }},
    {"fi_recvv", kScatters, [](const Call& c) {
        return fi_recvv(c.ep, c.pieces.iov(), c.descriptors, c.pieces.count(), c.peer, c.context); }},
    {"fi_recvmsg", kScatters, [](const Call& c) {
        const fi_msg message = c.plain();
        return fi_recvmsg(c.ep, &message, 0); }},
    {"fi_trecv", kTagged, [](const Call& c) {
        return fi_trecv(c.ep, c.whole.data(), c.whole.size(), c.descriptor, c.peer, kTag, 0, c.context); }},
    {"fi_trecvv", kTagged | kScatters, [](const Call& c) {
        return fi_trecvv(c.ep, c.pieces.iov(), c.descriptors, c.pieces.count(), c.peer, kTag, 0, c.context); }},
    {"fi_trecvmsg", kTagged | kScatters, [](const Call& c) {
        const fi_msg_tagged message = c.tagged();
        return fi_trecvmsg(c.ep, &message, 0); }},
};
// clang-format on

void try_variants(Pair& pair, const Variant& send, const Variant& receive, size_t size) {
    SCOPED_TRACE(std::string(send.name) + " to " + receive.name + ", " + std::to_string(size) + " bytes");
    Payload message(size, size, send.has(kSilent) ? Use::inject : Use::source);
    const Scattered gathered(pattern(size, size), 8);
    Payload buffer(size);
    const Scattered scattered(size, 3);
    Operation received = pair.b.start([&](Operation context) {
        return receive.call({pair.b.ep(), pair.to_a, buffer, scattered, context, pair.b.descriptor(buffer),
                             pair.b.descriptors(scattered)});
    });
    Operation sent = pair.a.start([&](Operation context) {
        return send.call({pair.a.ep(), pair.to_b, message, gathered, context, pair.a.descriptor(message),
                          pair.a.descriptors(gathered)});
    });

    const uint64_t kind = send.has(kTagged) ? FI_TAGGED : FI_MSG;
    if (send.has(kSilent))
        fill(message, size + 1);
    else
        EXPECT_EQ(pair.a.finish(sent).flags, kind | FI_SEND);
    const Completion entry = pair.b.finish(received);
    EXPECT_EQ(entry.flags, kind | FI_RECV | (send.has(kWithData) ? FI_REMOTE_CQ_DATA : 0));
    EXPECT_EQ(entry.len, size);
    EXPECT_TRUE(!send.has(kTagged) || entry.tag == kTag);
    EXPECT_TRUE(!send.has(kWithData) || entry.data == kData);
    check_pattern(receive.has(kScatters) ? scattered.gather() : contents_of(buffer), size);
}

TEST_P(Messages, EverySendCallReachesEveryReceiveCall) {
    Pair pair(with());
    for (const Variant& send : kSends) {
        for (const Variant& receive : kReceives) {
            if (send.has(kTagged) != receive.has(kTagged)) continue;
            for (const size_t size : {0, 5, 1024}) try_variants(pair, send, receive, size);
            if (!send.has(kSilent)) try_variants(pair, send, receive, 70 * kKiB);
        }
    }
    expect_quiet(pair.a);
    expect_quiet(pair.b);
}

TEST_P(Messages, EverySizeArrivesExpectedOrNot) {
    Pair pair(with());
    for (const size_t size : telling_sizes()) {
        SCOPED_TRACE(size);
        exchange(pair.a, pair.to_b, pair.b, size);

        const Payload message(size, 1);
        Payload buffer(size + 9);
        Operation sent = pair.a.send(pair.to_b, message, 1);
        EXPECT_EQ(pair.b.await_arrival(1).len, size);
        EXPECT_EQ(finish_both(pair, sent, pair.b.receive(buffer, 1)).len, size);
        check_pattern(View(buffer).first(size), 1);
        EXPECT_TRUE(is_blank(View(buffer).last(9)));
    }
    EXPECT_EQ(pair.b.statistic("unexpected_bytes"), 0U);
}

TEST_P(Messages, EverySmallSizeArrives) {
    Pair pair(with());
    for (size_t size = 0; size < 600; size += scaled(7, 1, 1)) exchange(pair.a, pair.to_b, pair.b, size);
}

TEST_P(Messages, NoBufferAtAllIsAMessage) {
    Pair pair(with());
    const fi_msg_tagged nothing{nullptr, nullptr, 0, pair.to_b, 3, 0, nullptr, 0};
    post([&] { return fi_tsendmsg(pair.a.ep(), &nothing, 0); });
    EXPECT_EQ(finish_both(pair, nullptr, pair.b.receive({}, 3)).len, 0U);
}

TEST_P(Messages, TheInjectFlagFreesTheBufferAndStillCompletes) {
    Pair pair(with());
    Payload message(1024, 1);
    Payload buffer(1024);
    Operation sent = pair.a.send(pair.to_b, message, 1, FI_INJECT | FI_DELIVERY_COMPLETE);
    fill(message, 2);
    finish_both(pair, sent, pair.b.receive(buffer, 1));
    check_pattern(buffer, 1);
}

TEST_P(Messages, TheMoreFlagLosesNothing) {
    Pair pair(with());
    pair.warm_up();
    const Payload message(kSmall, 1);
    for (uint64_t tag = 0; tag < 100; ++tag) pair.a.send(pair.to_b, message, tag, tag < 99 ? FI_MORE : 0);
    for (uint64_t tag = 0; tag < 100; ++tag) {
        Payload buffer(kSmall);
        EXPECT_EQ(pair.b.finish(pair.b.receive(buffer, 0, kAnyTag)).tag, tag);
        EXPECT_EQ(pair.a.next().err, 0);
    }
}

TEST_P(Messages, DescriptorsMayBeGiven) {
    Pair pair(with());
    for (const size_t size : {kSmall, kLarge}) {
        Payload message(size, 1);
        Payload buffer(size);
        const Region source = pair.a.expose(message, FI_SEND);
        const Region sink = pair.b.expose(buffer, FI_RECV);
        check(fi_recv(pair.b.ep(), buffer.data(), size, fi_mr_desc(sink.mr.get()), pair.to_a, &buffer));
        post([&] {
            return fi_send(pair.a.ep(), message.data(), size, fi_mr_desc(source.mr.get()), pair.to_b,
                           &message);
        });
        finish_both(pair, &message, &buffer);
        check_pattern(buffer, 1);
    }
}

// Before API 1.22 a descriptor means nothing unless the provider asked for FI_MR_LOCAL.
TEST_P(Messages, DescriptorsMayBeGarbage) {
    Pair pair(with());
    void* garbage = reinterpret_cast<void*>(0xBAD);
    Payload message(kLarge, 1);
    Payload buffer(kLarge);
    check(fi_recv(pair.b.ep(), buffer.data(), kLarge, garbage, pair.to_a, &buffer));
    post([&] { return fi_send(pair.a.ep(), message.data(), kLarge, garbage, pair.to_b, &message); });
    finish_both(pair, &message, &buffer);
    check_pattern(buffer, 1);
}

TEST_P(Messages, SelectiveCompletionReportsOnlyWhatAsksForIt) {
    Pair pair(with({.selective = true}));
    for (const size_t size : {kSmall, kLarge}) {
        const Payload message(size, 1);
        Payload buffer(size);
        check(
            fi_trecv(pair.b.ep(), buffer.data(), size, pair.b.descriptor(buffer), pair.to_a, 1, 0, nullptr));
        post([&] {
            return fi_tsend(pair.a.ep(), message.data(), size, pair.a.descriptor(message), pair.to_b, 1,
                            nullptr);
        });
        finish_both(pair, pair.a.send(pair.to_b, {}, 2, FI_FENCE), pair.b.receive({}, 2));
        check_pattern(buffer, 1);
        expect_quiet(pair.a);
        expect_quiet(pair.b);
    }
}

TEST_P(Messages, SelectiveCompletionFollowsTheDefaultFlags) {
    Pair pair(with({.tx_flags = FI_COMPLETION, .rx_flags = FI_COMPLETION, .selective = true}));
    Payload message(kSmall, 1);
    Payload buffer(kSmall);
    check(fi_trecv(pair.b.ep(), buffer.data(), kSmall, pair.b.descriptor(buffer), pair.to_a, 1, 0, &buffer));
    post([&] {
        return fi_tsend(pair.a.ep(), message.data(), kSmall, pair.a.descriptor(message), pair.to_b, 1,
                        &message);
    });
    finish_both(pair, &message, &buffer);

    // A call that takes flags ignores the defaults, and an inject never reports success.
    const fi_msg_tagged silent{nullptr, nullptr, 0, pair.to_b, 2, 0, nullptr, 0};
    post([&] { return fi_tsendmsg(pair.a.ep(), &silent, 0); });
    pair.a.inject(pair.to_b, {}, 2);
    pair.b.finish(pair.b.receive({}, 2));
    pair.b.finish(pair.b.receive({}, 2));
    expect_quiet(pair.a);
}

TEST_P(Messages, SelectiveCompletionStillReportsErrors) {
    Pair pair(with({.selective = true}));
    uint32_t narrow = 0;
    check(fi_trecv(pair.b.ep(), &narrow, sizeof narrow, nullptr, pair.to_a, 1, 0, &narrow));
    pair.a.inject(pair.to_b, pattern(8, 1), 1);
    EXPECT_EQ(pair.b.outcome(&narrow).err, FI_ETRUNC);
}

TEST(Self, MessagesAndRmaUseNoLink) {
    Node node;
    const fi_addr_t self = node.insert(node.name());
    for (const size_t size : telling_sizes()) exchange(node, self, node, size);

    const Payload message(kLarge, 1);
    Window window(node, kLarge);
    Operation sent = node.send(self, message, 1);
    EXPECT_EQ(node.await_arrival(1).source, self);
    Payload buffer(kLarge);
    node.finish(node.receive(buffer, 1, 0, self));
    node.finish(sent);
    node.finish(node.write(self, buffer, window.remote, FI_DELIVERY_COMPLETE));
    check_pattern(window.bytes, 1);

    EXPECT_GT(node.statistic("self_frames"), 0U);
    EXPECT_EQ(node.statistic("shm_frames") + node.statistic("verbs_frames"), 0U);
}

TEST(BothLinksOnVerbs, OneEndpointHasPeersOnEach) {
    Node far;
    const Setting link("FI_IBX_LINK", "auto");
    Node hub;
    Node near;
    for (Node* peer : {&near, &far}) {
        const fi_addr_t to_peer = hub.insert(peer->name());
        const fi_addr_t to_hub = peer->insert(hub.name());
        for (const size_t size : {kSmall, kLarge}) {
            exchange(hub, to_peer, *peer, size);
            exchange(*peer, to_hub, hub, size);
        }
    }
    EXPECT_GT(hub.statistic("shm_frames"), 0U);
    EXPECT_GT(hub.statistic("verbs_frames"), 0U);
    EXPECT_EQ(near.statistic("verbs_frames"), 0U);
}

TEST(MessagesBetweenProcesses, EverySizeComesBack) {
    Node node;
    Partner partner(node, {}, echo);
    for (const size_t size : telling_sizes()) round_trip(node, partner.address, size);
    partner.notify();
    partner.join();
}

} // namespace
} // namespace ibx::test
