// Large messages by each method, and what they cost on an adapter.
#include "cases/common.h"

#include <sys/mman.h>

namespace ibx::test {
namespace {

void send_scattered(Pair& pair, size_t size, size_t send_pieces, size_t receive_pieces) {
    const Scattered message(pattern(size, size), send_pieces);
    const Scattered buffer(size, receive_pieces);
    Operation received = pair.b.start([&](Operation context) {
        return fi_trecvv(pair.b.ep(), buffer.iov(), pair.b.descriptors(buffer), buffer.count(), pair.to_a, 1,
                         0, context);
    });
    Operation sent = pair.a.start([&](Operation context) {
        return fi_tsendv(pair.a.ep(), message.iov(), pair.a.descriptors(message), message.count(), pair.to_b,
                         1, context);
    });
    EXPECT_EQ(finish_both(pair, sent, received).len, size);
    check_pattern(buffer.gather(), size);
}

struct Rendezvous : testing::TestWithParam<const char*> {
    Setting limit{"FI_IBX_EAGER_LIMIT", "2k"};
    Setting method{"FI_IBX_RENDEZVOUS", GetParam()};
    Pair pair;
};
INSTANTIATE_TEST_SUITE_P(, Rendezvous, testing::Values("read", "write", "copy"),
                         [](const auto& method) { return std::string(method.param); });

TEST_P(Rendezvous, FragmentsNeedNotLineUp) {
    for (const size_t size : {size_t{2049}, 70 * kKiB + 1})
        for (const size_t send_pieces : {1, 3, 8})
            for (const size_t receive_pieces : {1, 4, 8})
                send_scattered(pair, size, send_pieces, receive_pieces);
    EXPECT_EQ(pair.a.statistic("rendezvous_sends"), 18U);
}

TEST_P(Rendezvous, PayloadMovesAsTheSettingSays) {
    exchange(pair.a, pair.to_b, pair.b, kMiB);
    const bool by_frames = std::string(GetParam()) == "copy" || on_datagrams();
    if (by_frames) {
        EXPECT_EQ(total(pair, "direct_bytes"), 0U);
        EXPECT_GE(total(pair, "copied_bytes"), kMiB);
    } else if (on_verbs()) {
        EXPECT_EQ(total(pair, "copied_bytes"), 0U);
        EXPECT_GE(total(pair, "direct_bytes"), kMiB);
    }
}

TEST_P(Rendezvous, FragmentsMayLieInSeparateMappingsOrBeEmpty) {
    constexpr size_t kPiece = 40 * kKiB;
    const Mapping mapped(kPiece);
    uint8_t on_stack[kPiece];
    Payload on_heap(kPiece);
    const Payload message(3 * kPiece, 1);
    const iovec pieces[] = {
        {mapped.data(), kPiece}, {nullptr, 0}, {on_stack, kPiece}, {on_heap.data(), kPiece}};

    void* for_b[] = {nullptr, nullptr, nullptr, pair.b.descriptor(on_heap)};
    void* for_a[] = {nullptr, nullptr, nullptr, pair.a.descriptor(on_heap)};

    Operation received = pair.b.start([&](Operation context) {
        return fi_trecvv(pair.b.ep(), pieces, for_b, 4, pair.to_a, 1, 0, context);
    });
    finish_both(pair, pair.a.send(pair.to_b, message, 1), received);
    Payload returned(message.size());
    Operation sent = pair.a.start(
        [&](Operation context) { return fi_tsendv(pair.a.ep(), pieces, for_a, 4, pair.to_b, 1, context); });
    finish_both(pair, sent, pair.b.receive(returned, 1));
    check_pattern(returned, 1);
}

TEST_P(Rendezvous, TheSourceMayBeReadOnly) {
    const Mapping message(kLarge);
    fill(message, 1);
    check_system(mprotect(message.data(), kLarge, PROT_READ));
    Payload buffer(kLarge);
    finish_both(pair, pair.a.send(pair.to_b, message, 1), pair.b.receive(buffer, 1));
    check_pattern(buffer, 1);
}

TEST_P(Rendezvous, ManyWaitAndAreTakenInReverse) {
    const size_t count = scaled(70, 200, 200);
    const Payload message(3 * kKiB + count, 1);
    for (size_t tag = 0; tag < count; ++tag) pair.a.send(pair.to_b, View(message).first(3 * kKiB + tag), tag);
    pair.b.await_arrival(count - 1);
    std::vector<Payload> buffers(count, Payload(message.size()));
    for (size_t tag = count; tag-- > 0;) pair.b.receive(buffers[tag], tag);
    for (size_t done = 0; done < count; ++done) {
        EXPECT_EQ(pair.a.next().err, 0);
        const Completion entry = pair.b.next();
        ASSERT_EQ(entry.len, 3 * kKiB + entry.tag);
        check_pattern(View(buffers[entry.tag]).first(entry.len), 1);
    }
}

// Among so many, some go each way, whichever is faster here.
TEST(ChosenCopyOnShm, ARendezvousTriesBothWaysAndAnEagerMessageNever) {
    constexpr size_t kCount = 20, kEager = 256 * kKiB;
    Pair pair;
    for (size_t number = 0; number < kCount; ++number) send_scattered(pair, kEager, 1 + number % 3, 1);
    EXPECT_EQ(pair.b.statistic("direct_bytes"), 0U)
        << "its sender must not depend on the receiver's progress";
    for (size_t number = 0; number < kCount; ++number)
        send_scattered(pair, kEager + 1 + number, 1 + number % 3, 2);
    EXPECT_GT(pair.b.statistic("direct_bytes"), kEager);
    EXPECT_GT(pair.b.statistic("copied_bytes"), kEager);
}

TEST(ChosenCopyOnShm, ALimitThatTheUserSetsIsKept) {
    const Setting eager("FI_IBX_EAGER_LIMIT", "64k"), direct("FI_IBX_DIRECT_LIMIT", "128k");
    Pair pair;
    for (int round = 0; round < 40; ++round) {
        for (const size_t size : {64 * kKiB, 100 * kKiB, 128 * kKiB})
            exchange(pair.a, pair.to_b, pair.b, size);
    }
    EXPECT_EQ(pair.b.statistic("direct_bytes"), 40 * 128 * kKiB);
}

// The adapter's work on one domain since this was made.
class Work {
public:
    explicit Work(const Node& node) : node_(node) {
        for (const char* name : {"verbs_work_requests", "verbs_signalled", "verbs_doorbells"})
            before_[name] = node.statistic(name);
    }
    uint64_t operator[](const char* name) const { return node_.statistic(name) - before_.at(name); }

private:
    const Node& node_;
    std::map<std::string, uint64_t> before_;
};

TEST(CostOnVerbs, AStreamOfInjectsSignalsAtMostOneWorkRequestInSixteen) {
    Pair pair;
    pair.warm_up();
    const Work work(pair.a);
    const size_t count = scaled(1024, 4096, 65536);
    for (uint64_t number = 0; number < count; ++number) {
        uint64_t got = 0;
        Operation received = pair.b.receive(bytes_of(got), 1);
        pair.a.inject(pair.to_b, bytes_of(number), 1);
        pair.b.finish(received);
        ASSERT_EQ(got, number);
    }
    EXPECT_GE(work["verbs_work_requests"], count);
    EXPECT_LE(work["verbs_signalled"] * 16, work["verbs_work_requests"]);
}

TEST(CostOnVerbs, AFourFragmentTransferIsOneChainAndCopiesNothing) {
    const Setting method("FI_IBX_RENDEZVOUS", "read");
    Pair pair;
    pair.warm_up();
    progress_for(20ms);
    const Work work(pair.b);
    send_scattered(pair, kLarge, 4, 1);
    // Four READs in one chain. The word that they are done may not overtake them, so it goes by itself.
    EXPECT_EQ(work["verbs_work_requests"], 5U);
    EXPECT_EQ(work["verbs_doorbells"], 2U);
    EXPECT_EQ(work["verbs_signalled"], 1U);
    EXPECT_EQ(total(pair, "copied_bytes"), 0U);
    EXPECT_EQ(pair.b.statistic("direct_bytes"), kLarge);
}

} // namespace
} // namespace ibx::test
