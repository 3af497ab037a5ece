// FI_MULTI_RECV: many messages in one posted buffer.
#include "cases/common.h"

namespace ibx::test {
namespace {

IBX_SUITE_ON_EITHER_TYPE(MultiReceive);

void set_minimum(Node& node, size_t minimum) {
    check(fi_setopt(&node.ep()->fid, FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV, &minimum, sizeof minimum));
    size_t read_back = 0;
    size_t size = sizeof read_back;
    check(fi_getopt(&node.ep()->fid, FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV, &read_back, &size));
    EXPECT_EQ(read_back, minimum);
}

// The buffer is its own context.
void post_buffer(Node& node, Payload& buffer, uint64_t flags = FI_COMPLETION) {
    const iovec piece{buffer.data(), buffer.size()};
    const fi_msg request{&piece, node.descriptors(buffer), 1, FI_ADDR_UNSPEC, &buffer, 0};
    post([&] { return fi_recvmsg(node.ep(), &request, FI_MULTI_RECV | flags); });
}

void inject(Pair& pair, size_t size, uint64_t seed) {
    post([&] { return fi_inject(pair.a.ep(), Payload(size, seed, Use::inject).data(), size, pair.to_b); });
}

View contents(const Completion& entry) { return {static_cast<uint8_t*>(entry.buf), entry.len}; }

bool releases(const Completion& entry) { return (entry.flags & FI_MULTI_RECV) != 0; }

TEST_P(MultiReceive, MessagesArePackedUntilLessThanTheMinimumIsLeft) {
    Pair pair(with({.more_caps = FI_MULTI_RECV}));
    set_minimum(pair.b, 128);
    for (const bool posted_early : {true, false}) {
        Payload buffers[] = {Payload(480), Payload(480)};
        if (!posted_early) {
            for (uint64_t seed = 0; seed < 6; ++seed) inject(pair, 128, seed);
            finish_both(pair, pair.a.send(pair.to_b, {}, 1), pair.b.receive({}, 1));
        }
        for (Payload& buffer : buffers) post_buffer(pair.b, buffer);
        for (uint64_t seed = 0; seed < 6; ++seed) {
            if (posted_early) inject(pair, 128, seed);
            Payload& buffer = buffers[seed / 3];
            Completion entry = pair.b.finish(&buffer);
            EXPECT_EQ(entry.buf, buffer.data() + seed % 3 * 128);
            EXPECT_EQ(entry.flags & ~FI_MULTI_RECV, FI_MSG | FI_RECV);
            check_pattern(contents(entry), seed);
            if (seed % 3 == 2 && !releases(entry)) entry = pair.b.finish(&buffer);
            EXPECT_EQ(releases(entry), seed % 3 == 2);
        }
    }
    expect_quiet(pair.b);
}

TEST_P(MultiReceive, TheReleaseIsReportedEvenWhenMessagesAreNot) {
    Pair pair(with({.more_caps = FI_MULTI_RECV, .selective = true}));
    set_minimum(pair.b, 64);
    Payload buffer(128);
    post_buffer(pair.b, buffer, 0);
    inject(pair, 64, 1);
    inject(pair, 64, 2);
    EXPECT_TRUE(releases(pair.b.finish(&buffer)));
    check_pattern(View(buffer).last(64), 2);
    expect_quiet(pair.b);
}

TEST_P(MultiReceive, AnEmptyMessageTakesNoRoomAndStillHasAPlace) {
    Pair pair(with({.more_caps = FI_MULTI_RECV}));
    Payload buffer(1024);
    post_buffer(pair.b, buffer);
    for (const size_t size : {64, 0, 64}) inject(pair, size, 1);
    for (const size_t offset : {0, 64, 64}) EXPECT_EQ(pair.b.finish(&buffer).buf, buffer.data() + offset);
}

TEST_P(MultiReceive, CancellingReleasesTheBuffer) {
    Pair pair(with({.more_caps = FI_MULTI_RECV}));
    set_minimum(pair.b, 64);
    Payload buffer(1024);
    post_buffer(pair.b, buffer);
    inject(pair, 64, 1);
    EXPECT_FALSE(releases(pair.b.finish(&buffer)));
    check(fi_cancel(&pair.b.ep()->fid, &buffer));
    const Completion entry = pair.b.outcome(&buffer);
    EXPECT_EQ(entry.err, FI_ECANCELED);
    EXPECT_TRUE(releases(entry));
}

TEST_P(MultiReceive, AMessageLongerThanTheBufferIsTruncated) {
    Pair pair(with({.more_caps = FI_MULTI_RECV}));
    set_minimum(pair.b, 64);
    Payload buffer(100);
    post_buffer(pair.b, buffer);
    inject(pair, 150, 1);
    Completion entry = pair.b.outcome(&buffer);
    EXPECT_EQ(entry.err, FI_ETRUNC);
    EXPECT_EQ(entry.olen, 50U);
    if (!releases(entry)) entry = pair.b.outcome(&buffer);
    EXPECT_TRUE(releases(entry));
}

// https://github.com/ofiwg/libfabric/issues/5599
TEST(Field, AMultiReceiveBufferIsReleasedOnceAndAfterItsLastMessage) {
    constexpr size_t kLongest = 40 * kKiB;
    const Setting limit("FI_IBX_EAGER_LIMIT", "4k");
    Node receiver({.more_caps = FI_MULTI_RECV});
    set_minimum(receiver, kLongest);
    std::vector<Payload> buffers(3, Payload(3 * kLongest));
    for (Payload& buffer : buffers) post_buffer(receiver, buffer);

    Node senders[3];
    const auto size_of = [](uint64_t number) { return number % 3 == 0 ? number * 7919 % kLongest : number; };
    const size_t count = scaled(90, 300, 600);
    std::vector<Scattered> messages;
    for (Node& sender : senders) sender.insert(receiver.name());
    for (uint64_t number = 0; number < count; ++number) {
        const Scattered& message = messages.emplace_back(pattern(size_of(number), number), 4);
        Node& sender = senders[number / 2 % 3];
        const fi_msg request{message.iov(), sender.descriptors(message), 4, 0, nullptr, number};
        post([&] { return fi_sendmsg(sender.ep(), &request, FI_REMOTE_CQ_DATA); });
    }

    std::map<Payload*, size_t> used;
    std::vector<bool> seen(count);
    for (size_t arrived = 0; arrived < count;) {
        const Completion entry = receiver.next();
        auto* buffer = static_cast<Payload*>(entry.op_context);
        ASSERT_EQ(entry.err, 0);
        if ((entry.flags & FI_RECV) != 0) {
            ASSERT_EQ(entry.len, size_of(entry.data));
            check_pattern(contents(entry), entry.data);
            ASSERT_FALSE(seen[entry.data]);
            seen[entry.data] = true;
            used[buffer] += entry.len;
            ++arrived;
        }
        if (!releases(entry)) continue;
        // Alignment may waste a few bytes for each message.
        EXPECT_GT(std::exchange(used[buffer], 0) + kKiB, buffer->size() - kLongest);
        fill(*buffer, count);
        post_buffer(receiver, *buffer);
    }
}

} // namespace
} // namespace ibx::test
