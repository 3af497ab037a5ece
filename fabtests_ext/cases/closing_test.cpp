// What becomes of messages when their sender closes, or cancels them.

#include <thread>

#include "common.h"

namespace ibx::test {
namespace {

IBX_SUITE_ON_EITHER_TYPE(Closing);

TEST_P(Closing, ALargeMessageThatIsLostKeepsItsPlaceAndFailsItsReceive) {
    const Setting timeout("FI_IBX_CLOSE_TIMEOUT", on_shm() ? "200ms" : "2s");
    Pair pair(with());
    pair.warm_up();
    const Payload large(kMiB, 1);
    pair.a.send(pair.to_b, large, 1);
    pair.a.inject(pair.to_b, pattern(8, 2), 1);
    wait_until("both are there", [&] { return pair.b.statistic("unexpected_messages") == 2; });
    const LogCapture log;
    pair.a.endpoint.reset();
    wait_until("the end is noticed", [&] { return pair.b.dump().find("link=") == std::string::npos; });

    Payload first(kMiB), second(8);
    EXPECT_EQ(pair.b.outcome(pair.b.receive(first, 1)).err, FI_ECONNRESET);
    EXPECT_TRUE(is_blank(first));
    pair.b.finish(pair.b.receive(second, 1));
    check_pattern(second, 2);
    EXPECT_EQ(log.lines_with("has not received").size(), 1U) << "on the sender's side";
    EXPECT_EQ(log.lines_with("will fail").size(), 1U) << "on the receiver's side";
}

TEST(Close, WaitsForAPeerThatListensLate) {
    const Setting timeout("FI_IBX_CLOSE_TIMEOUT", on_shm() || on_simulator() ? "4s" : "12s");
    const Address name = vacated_address();
    Node sender;
    sender.inject(sender.insert(name), {}, 1);
    const std::jthread closer([endpoint = std::move(sender.endpoint)]() mutable { endpoint.reset(); });
    std::this_thread::sleep_for(on_shm() || on_simulator() ? 1s : 2500ms); // well past a tenth of the timeout
    Node late({.source = name});
    late.finish(late.receive({}, 1));
}

TEST(Close, LogsWhatItGivesUp) {
    const Setting timeout("FI_IBX_CLOSE_TIMEOUT", "50ms");
    const Address name = vacated_address();
    Node sender;
    sender.inject(sender.insert(name), {}, 1);
    const LogCapture log;
    sender.endpoint.reset();
    EXPECT_EQ(log.lines_with(std::to_string(name.port())).size(), 1U) << log.text();
}

TEST(Close, TellsThePeerOfMessagesThatAFenceHeldBack) {
    const Setting timeout("FI_IBX_CLOSE_TIMEOUT", on_shm() || on_simulator() ? "500ms" : "2s");
    Pair pair;
    pair.warm_up();
    const Payload large(kLarge, 1);
    pair.a.send(pair.to_b, large, 1);
    pair.a.send(pair.to_b, {}, 2, FI_FENCE);
    pair.a.inject(pair.to_b, {}, 3);
    const LogCapture log;
    pair.a.endpoint.reset();
    const Completion gap = pair.b.next();
    EXPECT_EQ(gap.flags, FI_RECV);
    EXPECT_EQ(gap.err, FI_ECONNRESET);
    EXPECT_EQ(log.lines_with("2 messages from").size(), 1U) << log.text();
}

TEST(ExitBetweenProcesses, LogsTheSendsThatItGivesUp) {
    const LogCapture log;
    Node node;
    Partner(node, {}, [](Node& own, fi_addr_t parent, Pipe&) {
        const Payload large(kLarge, 1);
        own.finish(own.send(parent, {}, 1, FI_DELIVERY_COMPLETE));
        own.send(parent, large, 2);
        exit(0);
    }).join();
    EXPECT_EQ(log.lines_with("exiting with 1 unfinished sends").size(), 1U) << log.text();
}

// The client is stopped throughout the call, so the call can return only by not waiting for it.
void outlast_a_stopped_client(bool by_shutdown, size_t size) {
    const Setting timeout("FI_IBX_CLOSE_TIMEOUT", "1h");
    const Options options{.type = FI_EP_MSG, .tx_size = 16};
    Listener listener(options);
    const bool is_eager = size < kLarge;
    Child client([=, name = listener.name()](Pipe& pipe) {
        Node node(options);
        connect(node, name);
        pipe.notify();
        const auto count = pipe.receive<uint64_t>();
        expect_event(node.eq.get(), FI_SHUTDOWN);
        Payload buffer(size);
        for (uint64_t tag = 0; tag < count; ++tag) {
            const Completion entry = node.outcome(node.receive(buffer, 0, kAnyTag));
            require((entry.err == 0) == is_eager, "short messages arrive, and large ones fail");
            if (!is_eager) continue;
            require(entry.tag == tag, "they arrive in order");
            check_pattern(buffer, 1);
        }
    });
    const auto server = listener.accept();
    client.await();
    client.stop();
    Payload message(size, 1);
    uint64_t count = 0;
    while (count < 2000 &&
           fi_tsend(server->ep(), message.data(), size, server->descriptor(message), 0, count, nullptr) == 0)
        ++count;
    if (by_shutdown) {
        check(fi_shutdown(server->ep(), 0));
        EXPECT_EQ(server->pending(), count);
    }
    check(try_close(server->endpoint));
    fill(message, 2);
    client.resume();
    client.send(count);
    client.join();
}

TEST(CloseBetweenProcesses, OfAStoppedClientReturnsAndTheRestDrainsBehindIt) {
    outlast_a_stopped_client(false, 2 * kKiB);
}
TEST(CloseBetweenProcesses, AShutdownDoesTheSame) { outlast_a_stopped_client(true, 2 * kKiB); }
TEST(CloseBetweenProcesses, OfAStoppedClientTakesLargeBuffersBack) {
    outlast_a_stopped_client(false, kLarge);
}

// While the client is stopped, the server posts more injects than the link holds, with other operations
// around them, and closes. The client then takes every inject.
void close_behind_a_stopped_client(const std::function<void(Node& server, Remote remote)>& post_first,
                                   const std::function<void(Node& server, Remote remote)>& post_last) {
    const Setting timeout("FI_IBX_CLOSE_TIMEOUT", "1h");
    const Options options{.type = FI_EP_MSG, .mr_mode = kApplicationKeys};
    constexpr uint64_t kCount = 500;
    Listener listener(options);
    Child client([=, name = listener.name()](Pipe& pipe) {
        Node node(options);
        const Window window(node, kLarge, 1);
        connect(node, name);
        pipe.send(window.remote);
        expect_event(node.eq.get(), FI_SHUTDOWN);
        for (uint64_t tag = 0; tag < kCount; ++tag) node.finish(node.receive({}, tag));
    });
    const auto server = listener.accept();
    const auto remote = client.receive<Remote>();
    client.stop();
    post_first(*server, remote);
    for (uint64_t tag = 0; tag < kCount; ++tag) server->inject(0, {}, tag);
    post_last(*server, remote);
    check(try_close(server->endpoint));
    client.resume();
    client.join();
}

TEST(CloseBetweenProcesses, OfAStoppedClientDeliversInjectsAmongLargeOperations) {
    Payload sink(kLarge);
    const Payload message(kLarge, 2);
    close_behind_a_stopped_client([&](Node& server, Remote remote) { server.read(0, sink, remote); },
                                  [&](Node& server, Remote remote) {
                                      server.send(0, message, kAnyTag);
                                      server.write(0, message, remote);
                                  });
    EXPECT_TRUE(is_blank(sink));
}

TEST(CloseBetweenProcesses, OfAStoppedClientLeavesTheResultOfAnInjectedFetchAlone) {
    uint64_t result = 0;
    const auto fetch = [&](Node& server, Remote remote) {
        uint64_t one = 1;
        const fi_ioc operand{&one, 1};
        fi_ioc results{&result, 1};
        const fi_rma_ioc target{remote.address, 1, remote.key};
        const fi_msg_atomic call{&operand, nullptr, 1, 0, &target, 1, FI_UINT64, FI_SUM};
        post([&] { return fi_fetch_atomicmsg(server.ep(), &call, &results, nullptr, 1, FI_INJECT); });
    };
    close_behind_a_stopped_client(fetch, fetch);
    EXPECT_EQ(result, 0U);
}

// The first count fits the link, and the second must also queue.
TEST(CloseBetweenProcesses, AShutdownCallsNothingCancelledThatStillArrives) {
    const Setting timeout("FI_IBX_CLOSE_TIMEOUT", "1h");
    const Options options{.type = FI_EP_MSG};
    for (const uint64_t count : {3, 400}) {
        Listener listener(options);
        Child client([=, name = listener.name()](Pipe& pipe) {
            Node node(options);
            connect(node, name);
            pipe.notify();
            expect_event(node.eq.get(), FI_SHUTDOWN);
            for (uint64_t tag = 0; tag < count; ++tag) node.finish(node.receive({}, tag));
        });
        const auto server = listener.accept();
        client.await();
        client.stop();
        for (uint64_t tag = 0; tag < count; ++tag) server->send(0, {}, tag, FI_DELIVERY_COMPLETE);
        check(fi_shutdown(server->ep(), 0));
        ASSERT_EQ(server->pending(), count);
        for (uint64_t tag = 0; tag < count; ++tag) ASSERT_EQ(server->next().err, FI_ECONNABORTED);
        client.resume();
        client.join();
    }
}

// The injects keep the connection draining, and the large message can still be matched.
TEST(CloseBetweenProcesses, AReceiveThatFollowsAShutdownLeavesItsBufferAlone) {
    const Options options{.type = FI_EP_MSG};
    Listener listener(options);
    Child client([=, name = listener.name()](Pipe&) {
        Node node(options);
        connect(node, name);
        const Payload message(kLarge, 1);
        require(node.outcome(node.send(0, message, 1)).err != 0, "the send fails");
        expect_event(node.eq.get(), FI_SHUTDOWN);
    });
    const auto server = listener.accept();
    server->await_arrival(1);
    client.stop();
    for (int count = 0; count < 500; ++count) server->inject(0, {}, 2);
    check(fi_shutdown(server->ep(), 0));
    Payload buffer(kLarge);
    const Operation late = server->receive(buffer, 1);
    ASSERT_TRUE(server->has_finished(late));
    EXPECT_EQ(server->outcome(late).err, FI_ECONNRESET);
    check(try_close(server->endpoint));
    client.resume();
    client.join();
    EXPECT_TRUE(is_blank(buffer));
}

TEST(CloseBetweenProcesses, AShutdownDeliversWhatItReportsToAClientThatHasPushedBack) {
    const Setting timeout("FI_IBX_CLOSE_TIMEOUT", "1h");
    const Setting budget("FI_IBX_UNEXPECTED_BYTES", "8k");
    const Options options{.type = FI_EP_MSG};
    constexpr uint64_t kFirst = 4, kInjects = 500;
    const size_t size = 2 * kKiB;
    Listener listener(options);
    Child client([=, name = listener.name()](Pipe& pipe) {
        Node node(options);
        connect(node, name);
        pipe.await();
        expect_event(node.eq.get(), FI_SHUTDOWN);
        Payload buffer(size);
        node.finish(node.receive(buffer, 2));
        check_pattern(buffer, 1);
    });
    const auto server = listener.accept();
    const Payload message(size, 1);
    for (uint64_t i = 0; i < kFirst; ++i) server->send(0, message, 0);
    wait_until("it pushes back", [&] { return server->dump().find("envelopes_only") != std::string::npos; });
    client.stop();
    for (uint64_t i = 0; i < kInjects; ++i) server->inject(0, {}, 1);
    const Operation last = server->send(0, message, 2);
    check(fi_shutdown(server->ep(), 0));
    server->finish(last);
    client.resume();
    client.notify();
    client.join();
}

IBX_SUITE_ON_EITHER_TYPE(Cancelling);

TEST_P(Cancelling, ALargeSendThatNobodyReceivesEndsItAndTakesItBack) {
    Pair pair(with());
    const Payload message(kMiB, 1);
    const Operation sent = pair.a.send(pair.to_b, message, 1);
    pair.b.await_arrival(1);
    check(fi_cancel(&pair.a.ep()->fid, sent));
    EXPECT_EQ(pair.a.outcome(sent).err, FI_ECANCELED);

    Payload buffer(8);
    pair.a.inject(pair.to_b, pattern(8, 2), 1);
    pair.b.finish(pair.b.receive(buffer, 1));
    check_pattern(buffer, 2);
    expect_quiet(pair.a);
    expect_quiet(pair.b);
}

TEST_P(Cancelling, ASendEndsOnceAndBothSidesAgreeHow) {
    Pair pair(with());
    pair.warm_up();
    const Payload message(kLarge, 1);
    for (uint64_t tag = 0; tag < scaled(6, 24, 240); ++tag) {
        Payload buffer(kLarge);
        const Operation sent = pair.a.send(pair.to_b, message, tag);
        if (tag % 3 > 0) pair.b.await_arrival(tag);
        Operation received = tag % 2 ? pair.b.receive(buffer, tag) : nullptr;
        check(fi_cancel(&pair.a.ep()->fid, sent));
        if (!received) received = pair.b.receive(buffer, tag);
        const int error = pair.a.outcome(sent).err;
        if (error == FI_ECANCELED) check(fi_cancel(&pair.b.ep()->fid, received));
        EXPECT_EQ(pair.b.outcome(received).err, error);
        EXPECT_TRUE(error == 0 ? has_pattern(buffer, 1) : error == FI_ECANCELED && is_blank(buffer));
    }
    expect_quiet(pair.a);
}

TEST(Cancel, EndsWhatWaitsForAConnectionAtOnceAndSparesTheRest) {
    Node node;
    const Address name = vacated_address();
    const fi_addr_t late = node.insert(name);
    Payload bytes(kSmall);
    const Operation cancelled[] = {node.send(late, {}, 1), node.read(late, bytes, {}),
                                   node.write(late, bytes, {})};
    const Operation spared = node.send(late, {}, 2);
    for (Operation operation : cancelled) {
        check(fi_cancel(&node.ep()->fid, operation));
        ASSERT_TRUE(node.has_finished(operation));
        EXPECT_EQ(node.outcome(operation).err, FI_ECANCELED);
    }
    Node server({.source = name});
    EXPECT_EQ(server.finish(server.receive({}, 0, kAnyTag)).tag, 2U);
    node.finish(spared);
    expect_quiet(server);
}

TEST(CancelBetweenProcesses, EndsEvenIfThePeerNeverAnswers) {
    const Setting timeout("FI_IBX_CLOSE_TIMEOUT", "100ms");
    Node node;
    Partner partner(node, {}, echo);
    round_trip(node, partner.address, kSmall);
    partner.stop();
    const Payload message(kLarge, 1);
    const Operation sent = node.send(partner.address, message, 1);
    const Operation other = node.send(partner.address, message, 2);
    check(fi_cancel(&node.ep()->fid, sent));
    EXPECT_EQ(node.outcome(sent).err, FI_ECANCELED);
    EXPECT_EQ(node.outcome(other).err, FI_ECONNABORTED);
}

TEST(SuccessorBetweenProcesses, OfASenderThatSaidNoGoodbyeGetsALine) {
    Node node;
    Partner partner(node, {}, echo);
    round_trip(node, partner.address, kSmall);
    const Operation directed = node.receive({}, 1, 0, partner.address);
    partner.kill();
    EXPECT_NE(node.outcome(directed).err, 0);
    const LogCapture log;
    std::optional<Node> successor;
    wait_until("the address is free", [&] {
        try {
            successor.emplace(Options{.source = partner.name});
        } catch (const std::runtime_error&) {
            return false;
        }
        return true;
    });
    exchange(*successor, successor->insert(node.name()), node, kSmall);
    EXPECT_EQ(log.lines_with("no goodbye").size(), 1U) << log.text();
}

// A successor may call before the receiver has read, or even seen, the connection of the one before it.
TEST(SuccessorBetweenProcesses, DropsNothingThatItsPredecessorSent) {
    const uint64_t count = scaled(10, 2000, 2000);
    Node node;
    Child senders([count, receiver = node.name(), source = vacated_address()](Pipe&) {
        const auto domain = std::make_shared<Domain>(first_info(hints_for({.source = source}).get()));
        for (uint64_t tag = 0; tag < count; ++tag) {
            Node sender(domain, {.wait = FI_WAIT_UNSPEC});
            sender.send(sender.insert(receiver), {}, tag);
            fi_cq_tagged_entry entry; // a sleeper wakes in the midst of the receiver's handshake
            require(fi_cq_sread(sender.cq.get(), &entry, 1, nullptr, 60'000) == 1, "the send completes");
        }
    });
    for (uint64_t tag = 0; tag < count; ++tag) ASSERT_EQ(node.finish(node.receive({}, 0, kAnyTag)).tag, tag);
    senders.join();
}

// The others leave the receiver more than it reads before it turns to the successor's request.
TEST(SuccessorNativelyBetweenProcesses, WaitsForABusyReceiverToReadItsPredecessor) {
    constexpr uint64_t kSenders = 150, kEach = 100;
    Node first;
    Partner receiver(first, {}, [](Node& node, fi_addr_t, Pipe&) {
        for (uint64_t count = 0; count <= kSenders * kEach; ++count) node.finish(node.receive({}, 1));
    });
    std::deque<Node> senders;
    for (uint64_t count = 0; count < kSenders; ++count) {
        Node& sender = senders.emplace_back(first.domain, Options{});
        sender.finish(sender.send(sender.insert(receiver.name), {}, 0, FI_DELIVERY_COMPLETE));
    }
    receiver.stop();
    for (Node& sender : senders) {
        for (uint64_t count = 0; count < kEach; ++count) sender.inject(0, {}, 1);
    }
    const Address name = senders.back().name();
    senders.pop_back();
    Node successor({.source = name});
    successor.inject(successor.insert(receiver.name), {}, 1);
    receiver.resume();
    receiver.join();
}

} // namespace
} // namespace ibx::test
