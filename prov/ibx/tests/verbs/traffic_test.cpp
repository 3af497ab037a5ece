// What must hold on any adapter.
#include <deque>

#include "rig.h"
#include "support/failure.h"

namespace ibx::verbs_test {
namespace {

TEST(Connecting, GreetingsCrossAtFullLength) {
    const Network network;
    const std::string there(kMaxGreeting, 't');
    const std::string back(kMaxGreeting, 'b');
    End left, right;
    network.dial(left, there);
    std::unique_ptr<Request> request = network.await_request();
    EXPECT_EQ(text_of(request->greeting()), there);
    EXPECT_EQ(request->local_address(), network.listener->address());
    EXPECT_EQ(request->remote_address(), left->local_address());
    right.adopt(network.b.link->accept(std::move(request), bytes_of(back)));
    network.run_until([&] { return left.up && right.up; });
    EXPECT_EQ(text_of(left->greeting()), back);
    EXPECT_GE(left->traits.max_frame, 8192U + 32);
}

TEST(Connecting, EachFamilyReachesAWildcardListener) {
    Network network;
    for (const Address& address : network.a.port.addresses) {
        SCOPED_TRACE(address.text());
        network.listener = verbs_driver().listen(Address::any(address.family()), network.b.settings);
        End left, right;
        const Address remote = address.with_port(network.listener->address().port());
        left.adopt(network.a.link->connect(Address::any(address.family()), remote, bytes_of("hello")));
        right.adopt(network.b.link->accept(network.await_request(), bytes_of("welcome")));
        network.send(left, pattern(100, 1));
        network.run_until([&] { return right.frames.size() == 1; });
    }
}

TEST(Connecting, ARejectionCarriesItsGreeting) {
    const Network network;
    End left;
    network.dial(left);
    network.await_request()->reject(bytes_of("not today"));
    network.run_until([&] { return left.down; });
    EXPECT_FALSE(left.up);
    EXPECT_EQ(left->fault.code, FI_ECONNREFUSED);
    EXPECT_EQ(text_of(left->greeting()), "not today");
}

TEST(Connecting, ADroppedRequestAndAMissingListenerRefuse) {
    Network network;
    End dropped, unheard;
    network.dial(dropped);
    std::unique_ptr<Request> request = network.await_request();
    const Address address = network.listener->address();
    network.listener.reset();
    request.reset();
    unheard.adopt(network.a.link->connect(network.a.address(), address, bytes_of("hello")));
    network.run_until([&] { return dropped.down && unheard.down; });
    EXPECT_EQ(dropped->fault.code, FI_ECONNREFUSED);
    EXPECT_EQ(unheard->fault.code, FI_ECONNREFUSED);
    EXPECT_TRUE(unheard->greeting().empty());
}

TEST(Connecting, ALiveHostRefusesPortZeroBesideAnOpenRequest) {
    const Network network;
    End waiting;
    network.dial(waiting);
    network.run_until([&] { return is_readable(network.listener->fd()); });
    for (const Address& address : network.b.port.addresses) {
        End probe;
        probe.adopt(network.a.link->connect(address, address, bytes_of("hello")));
        network.run_until([&] { return probe.down; });
        EXPECT_EQ(probe->fault.code, FI_ECONNREFUSED) << address.text() << ": " << probe->fault.reason;
        EXPECT_TRUE(probe->greeting().empty());
    }
    EXPECT_FALSE(waiting.down);
}

TEST(Connecting, StoppedPeersHoldUpNeitherAProbeNorOtherConnects) {
    const Network network;
    const auto stopped = verbs_driver().listen(network.b.address(), network.b.settings);
    std::deque<End> waiting(70);
    for (End& end : waiting)
        end.adopt(network.a.link->connect(network.a.address(), stopped->address(), bytes_of("hello")));
    End probe, left, right;
    probe.adopt(network.a.link->connect(network.a.address(), network.b.address(), bytes_of("hello")));
    network.connect(left, right);
    network.run_until([&] { return probe.down; });
    EXPECT_EQ(probe->fault.code, FI_ECONNREFUSED);
    for (const End& end : waiting) EXPECT_FALSE(end.down) << end->fault.reason;
}

TEST(Connecting, ATakenAddressIsRefused) {
    const Network network;
    try {
        verbs_driver().listen(network.listener->address(), network.b.settings);
        ADD_FAILURE() << "two listeners share an address";
    } catch (const Failure& failure) {
        EXPECT_EQ(failure.code(), FI_EADDRINUSE);
    }
}

TEST(Connecting, ATypeOfServiceIsAccepted) {
    Settings settings = Settings::from_environment();
    settings.type_of_service = 106;
    Pair pair(settings);
    pair.send(pair.left, pattern(8, 1));
    pair.run_until([&] { return pair.right.frames.size() == 1; });
}

TEST(Traffic, RandomFramesAndTransfersArrive) {
    Pair pair;
    exchange_at_random(pair, 1, 400);
}

TEST(Traffic, TheSmallestWindowFlows) {
    Pair pair(with_window(2));
    exchange_at_random(pair, 2, 200);
}

TEST(Traffic, PeersWithDifferentSettingsAgree) {
    Settings strict = with_window(3);
    strict.receive_buffers = ReceiveBuffers::strict;
    Pair pair(with_window(100), strict);
    exchange_at_random(pair, 3, 200);
}

TEST(Traffic, SmallFramesAreRarelySignalled) {
    constexpr size_t kFrames = 640;
    Pair pair;
    const Meter meter(pair.a);
    for (size_t sent = 0; sent < kFrames; ++sent) pair.send(pair.left, pattern(32, sent));
    pair.run_until([&] { return pair.right.frames.size() == kFrames; });
    EXPECT_GE(meter("verbs_work_requests"), kFrames);
    EXPECT_LE(meter("verbs_signalled"), kFrames / 16);
}

TEST(Traffic, MoreSharesDoorbells) {
    Pair pair(with_window(64));
    const Meter meter(pair.a);
    for (size_t sent = 1; sent <= 64; ++sent) pair.send(pair.left, pattern(32, sent), {.more = sent < 64});
    pair.run_until([&] { return pair.right.frames.size() == 64; });
    EXPECT_LE(meter("verbs_doorbells"), 4U);
}

TEST(Traffic, AHeldDoorbellRingsAtAnotherPostOrAPoll) {
    Pair pair;
    End other_left, other_right;
    pair.connect(other_left, other_right);
    const Meter meter(pair.a);
    ASSERT_TRUE(pair.left.try_send(pattern(8, 1), {.more = true}));
    EXPECT_EQ(meter("verbs_doorbells"), 0U);
    ASSERT_TRUE(other_left.try_send(pattern(8, 2)));
    EXPECT_EQ(meter("verbs_doorbells"), 2U);
    ASSERT_TRUE(pair.left.try_send(pattern(8, 3), {.more = true}));
    pair.a.link->poll();
    EXPECT_EQ(meter("verbs_doorbells"), 3U);
    pair.run_until([&] { return pair.right.frames.size() == 2 && other_right.frames.size() == 1; });
}

TEST(Traffic, ATransferIsOneChainWithOneSignal) {
    Pair pair;
    for (const Transfer::Direction direction : {kRead, kWrite}) {
        Job job(pair, direction, {5000, 100, 30000, 900}, {9000, 9000, 9000, 9000});
        const Meter meter(pair.a);
        pair.run(job.transfer);
        EXPECT_TRUE(job.arrived());
        EXPECT_GE(meter("verbs_work_requests"), 4U);
        EXPECT_EQ(meter("verbs_doorbells"), 1U);
        EXPECT_EQ(meter("verbs_signalled"), 1U);
        EXPECT_EQ(meter("verbs_cq_entries"), 1U);
    }
}

TEST(Traffic, VisibleWritesShareATrailingRead) {
    Pair pair;
    std::deque<Job> jobs;
    const Meter meter(pair.a);
    for (int left = 10; left-- > 0;) {
        Transfer& transfer =
            jobs.emplace_back(pair, kWrite, std::vector<size_t>{8}, std::vector<size_t>{8}, true).transfer;
        transfer.visible = true;
        transfer.more = left > 0;
        pair.left->start(transfer);
    }
    pair.run_until([&] { return pair.left.finished.size() == jobs.size(); });
    for (const Job& job : jobs) EXPECT_TRUE(job.arrived());
    EXPECT_EQ(meter("verbs_work_requests"), 11U);
    EXPECT_EQ(meter("verbs_signalled"), 1U);
}

TEST(Traffic, AQuietWriteIsUnsignalledUntilServiced) {
    Pair pair;
    Job job(pair, kWrite, {8}, {8}, true);
    job.transfer.quiet = true;
    const Meter meter(pair.a);
    pair.left->start(job.transfer);
    pair.a.poll();
    EXPECT_EQ(meter("verbs_doorbells"), 1U);
    EXPECT_EQ(meter("verbs_signalled"), 0U);
    pair.run_until([&] { return !pair.left.finished.empty(); });
    EXPECT_TRUE(job.arrived());
}

TEST(Traffic, ARefusedTransferFailsBeforeTheConnection) {
    for (const Transfer::Direction direction : {kRead, kWrite}) {
        Pair pair;
        End other_left, other_right;
        pair.connect(other_left, other_right);
        Job job(pair, direction, {300, 300}, {200, 400});
        job.transfer.remote[0].address += 1;
        job.transfer.once = direction == kWrite;
        const Data before = job.remote.joined();
        pair.left->start(job.transfer);
        pair.run_until([&] { return pair.left.down && pair.right.down; });
        // iWARP need not give a reason. The transfer then stays unfinished, and its channel asks the peer.
        if (!pair.a.is_iwarp() || !pair.left.finished.empty()) {
            EXPECT_EQ(pair.left.finished.size(), 1U);
            EXPECT_EQ(job.transfer.error, FI_EACCES);
        }
        pair.left.connection.reset();
        EXPECT_TRUE(job.remote.joined() == before);
        pair.send(other_left, pattern(8, 1));
        pair.run_until([&] { return other_right.frames.size() == 1; });
    }
}

TEST(Traffic, DrainedFramesSurviveAClose) {
    Pair pair;
    for (size_t sent = 0; sent < 10; ++sent) ASSERT_TRUE(pair.left.try_send(pattern(sent * 800, sent)));
    for (const TimePoint deadline = now() + std::chrono::minutes(1);
         !pair.left->drained() && now() < deadline;) {
        pair.a.poll();
    }
    pair.left.connection.reset();
    pair.run_until([&] { return pair.right.down; });
    EXPECT_EQ(pair.right.frames.size(), 10U);
    EXPECT_EQ(pair.right->fault.code, FI_ECONNRESET);
}

TEST(Traffic, AFrameWakesAnArmedLink) {
    Pair pair;
    for (size_t round = 1; round <= 3; ++round) {
        pair.b.link->arm();
        pair.b.poll();
        EXPECT_FALSE(is_readable(pair.b.link->wake_fd()));
        ASSERT_TRUE(pair.left.try_send(pattern(8, round)));
        wait_readable(pair.b.link->wake_fd(), now() + std::chrono::minutes(1));
        EXPECT_TRUE(is_readable(pair.b.link->wake_fd()));
        pair.b.poll();
        EXPECT_EQ(pair.right.frames.size(), round);
    }
}

} // namespace
} // namespace ibx::verbs_test
