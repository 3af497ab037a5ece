// What a completion promises at each level, and what goes on while the application makes no call.
#include "cases/common.h"

namespace ibx::test {
namespace {

IBX_SUITE_ON_EITHER_TYPE(Levels);

TEST_P(Levels, AtEachTheBufferMayBeReused) {
    Pair pair(with());
    for (const uint64_t level : {FI_INJECT_COMPLETE, FI_TRANSMIT_COMPLETE, FI_DELIVERY_COMPLETE}) {
        for (const size_t size : {kSmall, 6 * kKiB, kLarge}) {
            Payload bytes(size, 1);
            Payload buffer(size);
            Operation received = pair.b.receive(buffer, 1);
            pair.a.finish(pair.a.send(pair.to_b, bytes, 1, level));
            fill(bytes, 2);
            pair.b.finish(received);
            check_pattern(buffer, 1);

            const Window window(pair.b, size);
            pair.a.finish(pair.a.write(pair.to_b, bytes, window.remote, level));
            fill(bytes, 3);
            pair.a.finish(pair.a.read(pair.to_b, buffer, window.remote, FI_FENCE));
            check_pattern(buffer, 2);
        }
    }
}

TEST_P(Levels, DeliveryMeansTheReceiveBufferIsFilled) {
    Pair pair(with());
    pair.b.pause();
    for (const size_t size : {kSmall, 6 * kKiB, kLarge}) {
        const Payload message(size, size);
        Payload buffer(size);
        Operation received = pair.b.receive(buffer, 1);
        pair.a.finish(pair.a.send(pair.to_b, message, 1, FI_DELIVERY_COMPLETE));
        check_pattern(buffer, size);
        pair.b.finish(received);
    }
}

TEST_P(Levels, DeliveryNeedsNoReceiveButAMatchDoes) {
    Pair pair(with());
    const Payload message(kSmall, 1);
    for (const size_t size : {size_t{0}, kSmall}) {
        Operation matched = pair.a.send(pair.to_b, View(message).first(size), 1, FI_MATCH_COMPLETE);
        pair.a.finish(pair.a.send(pair.to_b, message, 2, FI_DELIVERY_COMPLETE));
        pair.b.await_arrival(1);
        expect_quiet(pair.a);
        Payload buffer(size);
        finish_both(pair, matched, pair.b.receive(buffer, 1));
        check_pattern(buffer, 1);
    }
}

TEST(LevelsBetweenProcesses, AStoppedPeerHoldsBackDeliveryButNotReuse) {
    Node node;
    Partner partner(node, {}, echo);
    round_trip(node, partner.address, kSmall);
    partner.stop();
    const Payload message(kSmall, 1);
    node.finish(node.send(partner.address, message, 1, FI_INJECT_COMPLETE));
    Operation delivered = node.send(partner.address, message, 2, FI_DELIVERY_COMPLETE);
    progress_for(50ms);
    EXPECT_FALSE(node.has_finished(delivered));
    partner.resume();
    node.finish(delivered);
}

TEST(LevelsBetweenProcesses, WhatWasTransmittedSurvivesItsSender) {
    Node node;
    Partner partner(node, {}, [](Node& node, fi_addr_t parent, Pipe&) {
        node.finish(node.send(parent, pattern(kSmall, 1), 1, FI_TRANSMIT_COMPLETE));
        _exit(0);
    });
    partner.join();
    Payload buffer(kSmall);
    node.finish(node.receive(buffer, 1));
    check_pattern(buffer, 1);
}

// https://github.com/open-mpi/ompi/issues/7982
TEST(FieldBetweenProcesses, ADeliveredWriteIsInMemoryWithNoFurtherCall) {
    for (const auto& [mr_mode, method] :
         {std::pair{kProviderKeys, "read"}, {kApplicationKeys, "read"}, {kApplicationKeys, "copy"}}) {
        const Setting rendezvous("FI_IBX_RENDEZVOUS", method);
        const Options options{.mr_mode = mr_mode, .progress = FI_PROGRESS_AUTO};
        Node node(options);
        Partner target(node, options, [](Node& node, fi_addr_t, Pipe& pipe) {
            const Window window(node, 2 * kMiB);
            pipe.send(window.remote);
            for (const size_t size : telling_sizes()) {
                pipe.sleep_until_readable();
                pipe.await();
                pipe.send(has_pattern(flushed(window.bytes).first(size), size));
            }
        });
        const auto remote = target.receive<Remote>();
        for (const size_t size : telling_sizes()) {
            node.finish(node.write(target.address, pattern(size, size), remote, FI_DELIVERY_COMPLETE));
            target.notify();
            EXPECT_TRUE(target.receive<bool>()) << size << " bytes by " << method;
        }
        target.join();
    }
}

TEST(Progress, ATargetThatMakesNoCallServesRmaAtomicsAndRendezvous) {
    Pair pair({.mr_mode = kApplicationKeys, .progress = FI_PROGRESS_AUTO});
    const Window window(pair.b, kLarge);
    const Payload message(kLarge, 1);
    Payload received(kLarge);
    Payload buffer(kLarge);
    Operation posted = pair.b.receive(received, 1);
    Operation sent = pair.b.send(pair.to_a, message, 2);
    pair.b.pause();

    pair.a.finish(pair.a.write(pair.to_b, message, window.remote, FI_DELIVERY_COMPLETE));
    pair.a.finish(pair.a.read(pair.to_b, buffer, window.remote));
    check_pattern(buffer, 1);
    uint8_t first = 0;
    pair.a.finish(pair.a.start([&](Operation context) {
        return fi_fetch_atomic(pair.a.ep(), nullptr, 1, nullptr, &first, nullptr, pair.to_b,
                               window.remote.address, window.remote.key, FI_UINT8, FI_ATOMIC_READ, context);
    }));
    EXPECT_EQ(first, pattern(1, 1)[0]);
    pair.a.finish(pair.a.send(pair.to_b, message, 1));
    overwrite(buffer, blank(kLarge));
    pair.a.finish(pair.a.receive(buffer, 2));
    check_pattern(buffer, 1);

    pair.b.finish(posted);
    pair.b.finish(sent);
    check_pattern(received, 1);
}

TEST(Progress, InjectsArriveThoughTheyWereTheSendersLastCalls) {
    const Setting credits("FI_IBX_CREDITS", "2");
    Pair pair;
    pair.a.pause();
    for (uint64_t tag = 0; tag < 20; ++tag) check(fi_tinject(pair.a.ep(), "", 0, pair.to_b, tag));
    for (uint64_t tag = 0; tag < 20; ++tag) EXPECT_EQ(pair.b.finish(pair.b.receive({}, 0, kAnyTag)).tag, tag);
}

TEST(Progress, EndpointsOfOneDomainTalkToEachOtherAndToStrangers) {
    Node target;
    const Window window(target, 3 * kSmall);
    const Payload bytes(3 * kSmall, 1);
    Node sibling(target.domain, {});
    Node stranger;
    Node strangers_sibling(stranger.domain, {});
    target.pause();
    size_t at = 0;
    for (Node* initiator : {&sibling, &stranger, &strangers_sibling}) {
        const View part = View(bytes).subspan(at, kSmall);
        initiator->finish(initiator->write(initiator->insert(target.name()), part, window.remote + at,
                                           FI_DELIVERY_COMPLETE));
        at += kSmall;
    }
    check_pattern(flushed(window.bytes), 1);
}

TEST_P(Levels, ClosingDeliversWhatWasAccepted) {
    const Setting credits("FI_IBX_CREDITS", "4");
    Pair pair(with());
    for (uint64_t tag = 0; tag < 50; ++tag) pair.a.inject(pair.to_b, pattern(1024, tag), tag);
    EXPECT_EQ(try_close(pair.a.endpoint), 0);
    for (uint64_t tag = 0; tag < 50; ++tag) {
        Payload buffer(1024);
        ASSERT_EQ(pair.b.finish(pair.b.receive(buffer, 0, kAnyTag)).tag, tag);
        check_pattern(buffer, tag);
    }
}

TEST_P(Levels, BuffersAreFreeOnceTheEndpointIsClosed) {
    for (const char* method : {"read", "write"}) {
        const Setting rendezvous("FI_IBX_RENDEZVOUS", method);
        const Setting timeout("FI_IBX_CLOSE_TIMEOUT", "20ms");
        Pair pair(with());
        const Payload message(scaled(1, 4, 64) * kMiB, 1);
        Payload buffer(message.size());
        Operation sent = pair.a.send(pair.to_b, message, 1);
        pair.b.await_arrival(1);
        pair.b.receive(buffer, 1);
        pair.b.endpoint.reset();
        fill(buffer, 2);
        pair.a.outcome(sent);
        check_pattern(buffer, 2);
    }
}

} // namespace
} // namespace ibx::test
