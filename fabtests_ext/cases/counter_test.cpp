// Counters, local and remote.
#include "cases/common.h"

namespace ibx::test {
namespace {

IBX_SUITE_ON_EITHER_TYPE(Counters);

constexpr uint64_t kLocal = FI_SEND | FI_RECV | FI_READ | FI_WRITE;
constexpr uint64_t kRemote = FI_REMOTE_READ | FI_REMOTE_WRITE;

TEST(Counter, CanBeSetAddedToAndWaitedOn) {
    const Domain domain(first_info(hints_for({}).get()));
    const Owned<fid_cntr> owned = domain.open_counter();
    fid_cntr* counter = owned.get();
    check(fi_cntr_set(counter, 40));
    check(fi_cntr_add(counter, 2));
    EXPECT_EQ(fi_cntr_read(counter), 42U);
    EXPECT_EQ(fi_cntr_wait(counter, 42, -1), 0);
    EXPECT_EQ(fi_cntr_wait(counter, 43, 0), -FI_ETIMEDOUT);
    EXPECT_EQ(fi_cntr_wait(counter, 43, 5), -FI_ETIMEDOUT);
    check(fi_cntr_seterr(counter, 4));
    check(fi_cntr_adderr(counter, 1));
    EXPECT_EQ(fi_cntr_readerr(counter), 5U);
}

TEST_P(Counters, EachCallCountsOnceWhateverItsSize) {
    for (const int mr_mode : {kProviderKeys, kApplicationKeys}) {
        Pair pair(with({.more_caps = FI_RMA_EVENT, .mr_mode = mr_mode, .counted = kLocal | kRemote}));
        const Window window(pair.b, kLarge);
        for (const size_t size : {kSmall, 20 * kKiB, kLarge}) {
            Payload bytes(size);
            exchange(pair.a, pair.to_b, pair.b, size);
            pair.a.finish(pair.a.write(pair.to_b, bytes, window.remote));
            pair.a.finish(pair.a.read(pair.to_b, bytes, window.remote));
        }
        pair.a.inject(pair.to_b, {}, 1);
        pair.b.finish(pair.b.receive({}, 1));
        post([&] {
            return fi_inject_write(pair.a.ep(), "x", 1, pair.to_b, window.remote.address, window.remote.key);
        });

        const std::map<uint64_t, std::pair<uint64_t, uint64_t>> counts = {
            {FI_SEND, {4, 0}}, {FI_RECV, {0, 4}},         {FI_WRITE, {4, 0}},
            {FI_READ, {3, 0}}, {FI_REMOTE_WRITE, {0, 4}}, {FI_REMOTE_READ, {0, 3}}};
        for (const auto& [kind, count] : counts) {
            SCOPED_TRACE(fi_tostr(&kind, FI_TYPE_CAPS));
            expect_count(pair.a.counter(kind), count.first);
            expect_count(pair.b.counter(kind), count.second);
        }
    }
}

TEST_P(Counters, AtomicsCountAsWritesOrAsReads) {
    Pair pair(with({.more_caps = FI_RMA_EVENT, .selective = true, .counted = kLocal | kRemote}));
    uint64_t word = 0;
    const Region region = pair.b.expose(bytes_of(word));
    const uint64_t address = region.remote.address;
    const uint64_t key = region.remote.key;
    const uint64_t one = 1;
    uint64_t fetched = 0;
    fid_ep* ep = pair.a.ep();
    post([&] { return fi_inject_atomic(ep, &one, 1, pair.to_b, address, key, FI_UINT64, FI_SUM); });
    post(
        [&] { return fi_atomic(ep, &one, 1, nullptr, pair.to_b, address, key, FI_UINT64, FI_SUM, nullptr); });
    expect_count(pair.a.counter(FI_WRITE), 2);
    expect_count(pair.b.counter(FI_REMOTE_WRITE), 2);
    post([&] {
        return fi_fetch_atomic(ep, nullptr, 1, nullptr, &fetched, nullptr, pair.to_b, address, key, FI_UINT64,
                               FI_ATOMIC_READ, nullptr);
    });
    expect_count(pair.a.counter(FI_READ), 1);
    expect_count(pair.b.counter(FI_REMOTE_READ), 1);
    EXPECT_EQ(fetched, 2U);
    expect_quiet(pair.a);
}

// OpenSHMEM's quiet relies on this.
TEST_P(Counters, ACountedInjectIsVisibleAtTheTarget) {
    for (const int mr_mode : {kProviderKeys, kApplicationKeys}) {
        Pair pair(with({.mr_mode = mr_mode, .tx_flags = FI_DELIVERY_COMPLETE, .counted = FI_WRITE}));
        const Window window(pair.b, kSmall);
        pair.b.pause();
        for (uint64_t count = 1; count <= 5; ++count) {
            const Payload bytes(kSmall, count, Use::inject);
            post([&] {
                return fi_inject_write(pair.a.ep(), bytes.data(), kSmall, pair.to_b, window.remote.address,
                                       window.remote.key);
            });
            check(fi_cntr_wait(pair.a.counter(FI_WRITE), count, kPatienceMs));
            check_pattern(flushed(window.bytes), count);
        }
    }
}

TEST_P(Counters, ARegionsCounterCountsOnlyItsOwnWrites) {
    for (const int mr_mode : {kProviderKeys, kApplicationKeys}) {
        Pair pair(with({.more_caps = FI_RMA_EVENT, .mr_mode = mr_mode}));
        Owned<fid_cntr> counter = pair.b.domain->open_counter();
        const Window watched(pair.b, kLarge);
        const Window other(pair.b, kLarge);
        check(fi_mr_bind(watched.region.mr.get(), &counter->fid, FI_REMOTE_WRITE));
        EXPECT_EQ(try_close(counter), -FI_EBUSY);

        Payload bytes(kLarge, 1);
        pair.a.finish(pair.a.write(pair.to_b, bytes, other.remote, FI_DELIVERY_COMPLETE));
        pair.a.finish(pair.a.read(pair.to_b, Buffer(bytes).first(0), watched.remote));
        Operation written = pair.a.write(pair.to_b, bytes, watched.remote);
        expect_count(counter.get(), 1);
        check_pattern(watched.bytes, 1);
        pair.a.finish(written);
    }
}

TEST_P(Counters, AFailureCountsAsAnErrorAndEndsAWait) {
    Pair pair(with({.mr_mode = kApplicationKeys, .counted = kLocal}));
    pair.warm_up();
    const Payload bytes(kSmall, 1);
    Operation written = pair.a.write(pair.to_b, bytes, {0, 404});
    EXPECT_EQ(fi_cntr_wait(pair.a.counter(FI_WRITE), 1, kPatienceMs), -FI_EAVAIL);
    EXPECT_EQ(fi_cntr_readerr(pair.a.counter(FI_WRITE)), 1U);
    EXPECT_EQ(fi_cntr_read(pair.a.counter(FI_WRITE)), 0U);
    EXPECT_NE(pair.a.outcome(written).err, 0);
}

TEST_P(Counters, AnErrorThatWasReadEndsNoWait) {
    Pair pair(with({.mr_mode = kApplicationKeys, .counted = kLocal}));
    fid_cntr* counter = pair.a.counter(FI_WRITE);
    const Payload bytes(kSmall, 1);
    EXPECT_NE(pair.a.outcome(pair.a.write(pair.to_b, bytes, {0, 404})).err, 0);
    EXPECT_EQ(fi_cntr_wait(counter, 1, 0), -FI_ETIMEDOUT);

    // An error that belongs to another counter is still on the queue.
    EXPECT_NE(pair.a.outcome(pair.a.write(pair.to_b, bytes, {0, 404})).err, 0);
    check(fi_cancel(&pair.a.ep()->fid, pair.a.receive({}, 1)));
    EXPECT_EQ(fi_cntr_wait(counter, 1, 0), -FI_ETIMEDOUT);

    check(fi_cntr_adderr(counter, 1));
    EXPECT_EQ(fi_cntr_wait(counter, 1, 0), -FI_ETIMEDOUT);
    EXPECT_EQ(fi_cntr_readerr(counter), 3U);
}

TEST_P(Counters, AnErrorThatNobodyHasSeenEndsOneWait) {
    Pair pair(with({.mr_mode = kApplicationKeys, .counted = kLocal}));
    const Payload bytes(kSmall, 1);
    pair.a.write(pair.to_b, bytes, {0, 404});
    wait_until("the write fails", [&] { return fi_cq_read(pair.a.cq.get(), nullptr, 0) == -FI_EAVAIL; });
    EXPECT_EQ(fi_cntr_wait(pair.a.counter(FI_WRITE), 1, kPatienceMs), -FI_EAVAIL);
    EXPECT_EQ(fi_cntr_wait(pair.a.counter(FI_WRITE), 1, 0), -FI_ETIMEDOUT);
}

TEST(Counter, WithNoQueueAnErrorIsNewUntilTheCounterGivesIt) {
    const Node node;
    const Owned<fid_cntr> counter = node.domain->open_counter();
    Owned<fid_ep> ep;
    check(fi_endpoint(node.domain->domain.get(), node.domain->info.get(), out(ep), nullptr));
    check(fi_ep_bind(ep.get(), &node.av->fid, 0));
    check(fi_ep_bind(ep.get(), &counter->fid, kLocal));
    check(fi_enable(ep.get()));
    for (const bool read_first : {false, true}) {
        check(fi_trecv(ep.get(), nullptr, 0, nullptr, FI_ADDR_UNSPEC, 1, 0, &ep));
        check(fi_cancel(&ep->fid, &ep));
        if (read_first) fi_cntr_readerr(counter.get());
        EXPECT_EQ(fi_cntr_wait(counter.get(), 1, 0), read_first ? -FI_ETIMEDOUT : -FI_EAVAIL);
    }
}

// https://github.com/ofiwg/libfabric/pull/9332
TEST(FieldBetweenProcesses, ARefusedInjectCountsNowhere) {
    for (const int mr_mode : {kProviderKeys, kApplicationKeys}) {
        const Options options{.mr_mode = mr_mode, .tx_size = scaled(64, 0, 0), .counted = FI_WRITE};
        const uint64_t count = scaled(400, 100'000, 100'000);
        Node node(options);
        Partner target(node, options, [count](Node& node, fi_addr_t, Pipe& pipe) {
            std::vector<uint64_t> words(count);
            const Region region = node.expose({reinterpret_cast<uint8_t*>(words.data()), count * 8});
            pipe.send(region.remote);
            pipe.await();
            for (uint64_t index = 0; index < count; ++index) ASSERT_EQ(words[index], index);
        });
        const auto remote = target.receive<Remote>();
        uint64_t accepted = 0;
        const auto inject = [&] {
            return fi_inject_write(node.ep(), &accepted, 8, target.address, remote.address + accepted * 8,
                                   remote.key);
        };
        node.finish(node.send(target.address, {}, 1, FI_DELIVERY_COMPLETE));
        target.stop();
        while (accepted < count && inject() == 0) ++accepted;
        // An adapter takes one-sided writes for a stopped target, and a software one may keep up with them.
        EXPECT_TRUE(accepted < count || (on_verbs() && mr_mode == kProviderKeys));
        target.resume();
        for (; accepted < count; ++accepted) post(inject);
        expect_count(node.counter(FI_WRITE), count);
        node.finish(node.send(target.address, {}, 1, FI_FENCE | FI_DELIVERY_COMPLETE));
        target.notify();
        target.join();
    }
}

TEST(Counter, HasNewsWhenItReturnsToItsOldValueAfterBeingSet) {
    Pair pair({.counted = FI_RECV});
    fid_cntr* counter = pair.b.counter(FI_RECV);
    fid* handle = &counter->fid;
    Owned<fid_poll> set;
    fi_poll_attr attributes{};
    check(fi_poll_open(pair.b.domain->domain.get(), &attributes, out(set)));
    check(fi_poll_add(set.get(), handle, 0));
    for (int round = 0; round < 3; ++round) {
        exchange(pair.a, pair.to_b, pair.b, kSmall);
        void* context = nullptr;
        EXPECT_EQ(fi_poll(set.get(), &context, 1), 1) << round;
        EXPECT_EQ(fi_trywait(pair.b.domain->fabric.get(), &handle, 1), -FI_EAGAIN) << round;
        post([&] { return fi_trywait(pair.b.domain->fabric.get(), &handle, 1); });
        expect_count(counter, 1);
        check(fi_cntr_set(counter, 0));
    }
}

} // namespace
} // namespace ibx::test
