// The sizes at which a message changes from one short path to the next.
#include "cases/common.h"

namespace ibx::test {
namespace {

constexpr size_t kLongestShort = 130;

void inject_numbered(Pair& pair, size_t size, uint64_t number) {
    const Payload message(size, number, Use::inject);
    post([&] {
        return number % 2 ? fi_tinjectdata(pair.a.ep(), message.data(), size, ~number, pair.to_b, number)
                          : fi_tinject(pair.a.ep(), message.data(), size, pair.to_b, number);
    });
}

void expect_numbered(const fi_cq_tagged_entry& entry, const Payload& buffer, size_t size, uint64_t number) {
    ASSERT_EQ(entry.op_context, &buffer);
    ASSERT_EQ(entry.flags, FI_RECV | FI_TAGGED | (number % 2 ? FI_REMOTE_CQ_DATA : 0));
    ASSERT_EQ(entry.len, size);
    ASSERT_EQ(entry.tag, number);
    ASSERT_TRUE(number % 2 == 0 || entry.data == ~number);
    check_pattern(View(buffer).first(size), number);
    ASSERT_TRUE(is_blank(View(buffer).subspan(size)));
}

// Nothing else polls the receiver, so the entry can go straight into the caller's array.
fi_cq_tagged_entry read_directly(Node& node) {
    fi_cq_tagged_entry entry{};
    node.pause();
    EXPECT_EQ(retry([&] { return fi_cq_read(node.cq.get(), &entry, 1); }), 1);
    return entry;
}

TEST(ShortMessages, OfEverySizeArriveOneByOne) {
    Pair pair;
    pair.warm_up();
    for (uint64_t number = 0; number < 2 * kLongestShort; ++number) {
        Payload buffer(kLongestShort);
        check(fi_trecv(pair.b.ep(), buffer.data(), buffer.size(), pair.b.descriptor(buffer), pair.to_a, 0,
                       kAnyTag, &buffer));
        inject_numbered(pair, number / 2, number);
        ASSERT_NO_FATAL_FAILURE(expect_numbered(read_directly(pair.b), buffer, number / 2, number));
    }
}

TEST(ShortMessages, KeepTheirOrderWhenTheLinkIsFull) {
    Pair pair;
    pair.warm_up();
    std::vector<Payload> buffers(600, Payload(kLongestShort));
    const auto size_of = [](uint64_t number) { return number * 7 % (number < 300 ? 33 : kLongestShort); };
    for (Payload& buffer : buffers)
        check(fi_trecv(pair.b.ep(), buffer.data(), buffer.size(), pair.b.descriptor(buffer), pair.to_a, 0,
                       kAnyTag, &buffer));
    for (uint64_t number = 0; number < buffers.size(); ++number)
        inject_numbered(pair, size_of(number), number);
    for (uint64_t number = 0; number < buffers.size(); ++number)
        ASSERT_NO_FATAL_FAILURE(
            expect_numbered(read_directly(pair.b), buffers[number], size_of(number), number));
}

TEST(ShortMessages, AreCountedAndTruncatedLikeAnyOther) {
    Pair pair({.counted = FI_SEND | FI_RECV});
    pair.warm_up();
    const uint64_t sent = fi_cntr_read(pair.a.counter(FI_SEND));
    const uint64_t received = fi_cntr_read(pair.b.counter(FI_RECV));
    Payload buffer(8);
    check(fi_trecv(pair.b.ep(), buffer.data(), buffer.size(), pair.b.descriptor(buffer), pair.to_a, 0, 0,
                   &buffer));
    inject_numbered(pair, 8, 0);
    expect_numbered(read_directly(pair.b), buffer, 8, 0);
    expect_count(pair.a.counter(FI_SEND), sent + 1);
    expect_count(pair.b.counter(FI_RECV), received + 1);

    Pair uncounted;
    uncounted.warm_up();
    uncounted.b.pause();
    uncounted.b.receive(Buffer(buffer).first(7), 2);
    inject_numbered(uncounted, 8, 2);
    fi_cq_tagged_entry entry{};
    EXPECT_EQ(retry([&] { return fi_cq_read(uncounted.b.cq.get(), &entry, 1); }), -FI_EAVAIL);
    EXPECT_EQ(uncounted.b.next().err, FI_ETRUNC);
}

} // namespace
} // namespace ibx::test
