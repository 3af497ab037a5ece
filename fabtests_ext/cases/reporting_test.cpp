// When entries come, in which order, and whom they name.

#include <csignal>
#include <thread>

#include "common.h"

namespace ibx::test {
namespace {

IBX_SUITE_ON_EITHER_TYPE(Fence);

TEST_P(Fence, HoldsRmaUntilAnEarlierMessageIsInItsBuffer) {
    const Setting idle("FI_IBX_PROGRESS_INTERVAL", "1h"), no_upkeep("FI_IBX_PEER_TIMEOUT", "1h");
    Pair pair(with());
    pair.warm_up();
    const Window window(pair.b, kSmall);
    const Bytes message = pattern(kSmall, 1);
    for (const bool fence_on_the_write : {true, false}) {
        Bytes buffer = blank(kSmall);
        const Operation received = pair.b.receive(buffer, 1);
        pair.b.pause();
        pair.a.inject(pair.to_b, message, 1);
        if (!fence_on_the_write) pair.a.send(pair.to_b, {}, 2, FI_FENCE);
        const Operation written = pair.a.write(pair.to_b, message, window.remote,
                                               FI_DELIVERY_COMPLETE | (fence_on_the_write ? FI_FENCE : 0));
        progress_for(scaled(100, 10, 10) * 1ms);
        EXPECT_TRUE(!pair.a.has_finished(written) || has_pattern(buffer, 1));
        pair.b.resume();
        pair.a.finish(written);
        pair.b.finish(received);
    }
}

TEST(CompletionOrder, OnAConnectionReceivesEndAsTheyWereMatched) {
    Pair pair({.type = FI_EP_MSG});
    EXPECT_EQ(pair.b.info().rx_attr->comp_order, FI_ORDER_STRICT);
    const Window window(pair.b, kSmall);
    const size_t sizes[] = {kMiB, 8, kLarge, 0, 20 * kKiB, 8};
    const Bytes message = pattern(kMiB, 1);
    for (const bool receives_first : {true, false}) {
        std::vector<Bytes> buffers;
        std::vector<Operation> expected;
        const auto post_receives = [&] {
            for (const size_t size : sizes) expected.push_back(pair.b.receive(buffers.emplace_back(size), 1));
        };
        if (receives_first) post_receives();
        for (const size_t size : sizes) pair.a.send(pair.to_b, View(message).first(size), 1);
        if (receives_first) {
            post([&] {
                return fi_inject_writedata(pair.a.ep(), "x", 1, 7, pair.to_b, window.remote.address,
                                           window.remote.key);
            });
            expected.push_back(nullptr);
        } else {
            wait_until("all are there",
                       [&] { return pair.b.statistic("unexpected_messages") == std::size(sizes); });
            post_receives();
        }
        for (Operation operation : expected) {
            const Completion entry = pair.b.next();
            EXPECT_EQ(entry.err, 0);
            EXPECT_EQ(entry.op_context, operation);
        }
        for (const Bytes& buffer : buffers) check_pattern(buffer, 1);
        for (size_t sends = 0; sends < std::size(sizes); ++sends) pair.a.next();
    }
}

TEST(CompletionOrder, OnRequestSoDoTransmitsAndTheirFailures) {
    Pair pair({.type = FI_EP_MSG, .mr_mode = kApplicationKeys, .tx_completion_order = FI_ORDER_STRICT});
    const Window window(pair.b, kSmall);
    const Bytes large(kMiB);
    Bytes buffer(kMiB), fetched(kSmall);
    const Operation posted[] = {
        pair.a.send(0, large, 1), pair.a.send(0, {}, 2), pair.a.read(0, fetched, window.remote),
        pair.a.read(0, fetched, {0, window.remote.key + 1}), pair.a.send(0, {}, 3, FI_DELIVERY_COMPLETE)};
    pair.b.finish(pair.b.receive({}, 3));
    expect_quiet(pair.a);
    pair.b.finish(pair.b.receive(buffer, 1));
    for (const Operation& operation : posted) {
        const Completion entry = pair.a.next();
        EXPECT_EQ(entry.op_context, operation);
        EXPECT_EQ(entry.err, &operation == &posted[3] ? FI_EACCES : 0);
    }

    Info none;
    EXPECT_EQ(fi_getinfo(kApiVersion, nullptr, nullptr, 0,
                         hints_for({.tx_completion_order = FI_ORDER_STRICT}).get(), out(none)),
              -FI_ENODATA);
}

TEST(CompletionOrder, ACancelledSendThatAwaitsItsTurnHoldsNoFence) {
    Pair pair({.type = FI_EP_MSG, .tx_completion_order = FI_ORDER_STRICT});
    Bytes large(kMiB), buffer(kMiB);
    const Operation posted[] = {pair.a.send(0, large, 1), pair.a.send(0, {}, 2, FI_FENCE),
                                pair.a.send(0, {}, 3)};
    check(fi_cancel(&pair.a.ep()->fid, posted[2]));
    pair.b.finish(pair.b.receive(buffer, 1));
    pair.b.finish(pair.b.receive({}, 2));
    for (const Operation& operation : posted) {
        const Completion entry = pair.a.next();
        EXPECT_EQ(entry.op_context, operation);
        EXPECT_EQ(entry.err, &operation == &posted[2] ? FI_ECANCELED : 0);
    }
}

// Has the message completed inside the receiver, whose queue nobody reads.
void complete_unread(Node& sender, Node& receiver, Buffer buffer) {
    receiver.receive(buffer, 1);
    sender.finish(
        sender.send(sender.insert(receiver.name()), pattern(buffer.size(), 1), 1, FI_DELIVERY_COMPLETE));
}

TEST(Sender, IsLookedUpWhenItsEntryIsRead) {
    Node receiver;
    Bytes buffer(kSmall);
    auto sender = std::make_unique<Node>();
    const Address name = sender->name();
    complete_unread(*sender, receiver, buffer);
    sender.reset();
    progress_for(5ms);
    receiver.insert(vacated_address());
    const fi_addr_t inserted = receiver.insert(name);
    EXPECT_EQ(receiver.next().source, inserted);
}

TEST(Sender, IsNotTakenForTheOneThatGotItsIndex) {
    Node receiver, sender, bystander;
    Bytes buffer(kSmall);
    fi_addr_t index = receiver.insert(sender.name());
    const fi_addr_t unmoved = receiver.insert(bystander.name());
    for (const bool comes_back : {true, false}) {
        receiver.pause();
        complete_unread(sender, receiver, buffer);
        complete_unread(bystander, receiver, buffer);
        check(fi_av_remove(receiver.av.get(), &index, 1, 0));
        ASSERT_EQ(receiver.insert(vacated_address()), index);
        index = comes_back ? receiver.insert(sender.name()) : FI_ADDR_NOTAVAIL;
        EXPECT_EQ(receiver.next().source, index);
        EXPECT_EQ(receiver.next().source, unmoved);
    }
}

TEST(Sender, NorAfterTheReceivingEndpointHasClosed) {
    Node receiver, sender;
    Bytes buffer(kSmall);
    fi_addr_t index = receiver.insert(sender.name());
    receiver.pause();
    complete_unread(sender, receiver, buffer);
    check(try_close(receiver.endpoint));
    check(fi_av_remove(receiver.av.get(), &index, 1, 0));
    ASSERT_EQ(receiver.insert(vacated_address()), index);
    EXPECT_EQ(receiver.next().source, FI_ADDR_NOTAVAIL);
}

TEST(Sender, ThatIsUnknownGivesItsNameInAnErrorEntry) {
    Node receiver({.more_caps = FI_SOURCE_ERR});
    Node sender;
    Bytes buffer(kSmall);
    complete_unread(sender, receiver, buffer);
    fi_cq_tagged_entry entry;
    ASSERT_EQ(fi_cq_read(receiver.cq.get(), &entry, 1), -FI_EAVAIL);
    Address name;
    fi_cq_err_entry error{.err_data = &name.storage, .err_data_size = sizeof name.storage};
    ASSERT_EQ(fi_cq_readerr(receiver.cq.get(), &error, 0), 1);
    EXPECT_EQ(error.err, FI_EADDRNOTAVAIL);
    EXPECT_EQ(error.len, kSmall);
    EXPECT_EQ(error.tag, 1U);
    check_pattern(buffer, 1);
    const Address expected = sender.name();
    ASSERT_EQ(error.err_data_size, expected.size());
    EXPECT_EQ(std::memcmp(&name.storage, &expected.storage, expected.size()), 0) << "with its token";

    const fi_addr_t inserted = receiver.insert(name);
    complete_unread(sender, receiver, buffer);
    EXPECT_EQ(receiver.next().source, inserted);
}

// Signals the thread until its wait, which has no timeout, has returned.
void interrupt(const std::function<long()>& wait) {
    struct sigaction action {
    }, before{};
    action.sa_handler = [](int) {};
    action.sa_flags = SA_RESTART;
    check_system(sigaction(SIGUSR1, &action, &before));
    std::atomic<long> result = 1;
    std::thread sleeper([&] { result = wait(); });
    for (; result == 1; std::this_thread::sleep_for(2ms)) pthread_kill(sleeper.native_handle(), SIGUSR1);
    sleeper.join();
    check_system(sigaction(SIGUSR1, &before, nullptr));
    EXPECT_EQ(result, -FI_EAGAIN);
}

TEST(Signal, EndsAWaitOnEitherKindOfQueue) {
    const Node node({.type = FI_EP_MSG, .wait = FI_WAIT_UNSPEC});
    fi_cq_tagged_entry entry;
    uint32_t type = 0;
    interrupt([&] { return fi_cq_sread(node.cq.get(), &entry, 1, nullptr, -1); });
    interrupt([&] { return fi_eq_sread(node.eq.get(), &type, &entry, sizeof entry, -1, 0); });
}

TEST(MisalignedAtomic, IsAppliedLikeAnyOther) {
    Pair pair;
    const Window window(pair.b, 64);
    for (size_t offset = 1; offset < 8; ++offset) {
        auto* place = const_cast<uint8_t*>(window.bytes.data()) + offset;
        int64_t start[2] = {40, -1}, added[2] = {2, 3}, old[2] = {};
        std::memcpy(place, start, sizeof start);
        const Remote target = window.remote + offset;
        pair.a.finish(pair.a.start([&](Operation context) {
            return fi_fetch_atomic(pair.a.ep(), added, 2, nullptr, old, nullptr, pair.to_b, target.address,
                                   target.key, FI_INT64, FI_SUM, context);
        }));
        EXPECT_EQ(std::memcmp(old, start, sizeof old), 0);
        std::memcpy(start, place, sizeof start);
        EXPECT_EQ(start[0], 42);
        EXPECT_EQ(start[1], 2);
    }
}

} // namespace
} // namespace ibx::test
