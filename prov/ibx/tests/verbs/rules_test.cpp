// The link under hardware's rules and limits. The simulated adapter aborts when one is broken.
#include <sys/resource.h>

#include <deque>

#include "link/verbs/wire.h"
#include "sim/queue_pair.h"
#include "simulated.h"
#include "support/failure.h"
#include "support/handles.h"

namespace ibx::verbs_test {
namespace {

using Rules = Simulated;
using verbs::FrameType;

Data frame_of(FrameType type, uint16_t credits, size_t size = verbs::kFrameHeaderSize) {
    Data frame(std::max(size, verbs::kFrameHeaderSize));
    verbs::FrameHeader{type, credits}.store(frame.data());
    frame.resize(size);
    return frame;
}

TEST_F(Rules, PortsHaveTheirAddresses) {
    sim::reset({.adapters = 2});
    const Port port = port_of_adapter(1);
    EXPECT_EQ(port.device, "sim1");
    ASSERT_EQ(port.addresses.size(), 2U);
    EXPECT_EQ(port.addresses[0].host(), sim::ipv4_address(1));
    EXPECT_EQ(port.addresses[1].host(), sim::ipv6_address(1));
    sim::reset({.adapters = 0});
    EXPECT_TRUE(verbs_driver().ports(Settings::defaults()).empty());
}

TEST_F(Rules, TrafficSurvivesEveryOrderOfDelivery) {
    for (uint64_t seed = 1; seed <= 24; ++seed) {
        sim::Config config{.seed = seed, .longest_delay = 20};
        config.limits.inline_bytes = seed % 4 == 0 ? 0 : config.limits.inline_bytes;
        config.limits.message_bytes = seed % 3 == 0 ? verbs::kBufferSize : config.limits.message_bytes;
        config.limits.queue_entries = seed % 7 < 2 ? 31 : config.limits.queue_entries;
        sim::reset(config);
        Pair pair(with_window(std::array{2, 3, 5, 16, 64}[seed % 5]));
        sim::set_stepped(true);
        exchange_at_random(pair, seed, 160, [&] {
            for (uint64_t step = 0; step < 5 * seed; ++step) sim::step();
        });
        sim::set_stepped(false);
    }
}

TEST_F(Rules, ALongTransferIsSplitWithinOneChainOrSeveral) {
    sim::Config config;
    config.limits.message_bytes = 16 << 10;
    sim::reset(config);
    Pair pair;
    for (const Transfer::Direction direction : {kRead, kWrite}) {
        Job fits(pair, direction, {160 << 10}, {160 << 10});
        const Meter meter(pair.a);
        pair.run(fits.transfer);
        EXPECT_TRUE(fits.arrived());
        EXPECT_EQ(meter("verbs_doorbells"), 1U);
        EXPECT_EQ(meter("verbs_signalled"), 1U);
        Job longer(pair, direction, {1, 3 << 20}, {3 << 20, 1});
        pair.run(longer.transfer);
        EXPECT_TRUE(longer.arrived());
    }
}

TEST_F(Rules, ALongChainGetsTheSlotsOfAnUnsignalledTail) {
    sim::Config config;
    config.limits.queue_entries = 31;
    sim::reset(config);
    Pair pair(with_window(24));
    Job job(pair, kRead, std::vector<size_t>(8, 100), {50, 100, 100, 100, 100, 100, 100, 150});
    for (int frame = 0; frame < 19; ++frame) ASSERT_TRUE(pair.left.try_send(pattern(8, frame)));
    pair.left->start(job.transfer);
    pair.a.poll();
    EXPECT_TRUE(job.arrived());
}

TEST_F(Rules, AFrameDoesNotPassAWaitingWrite) {
    sim::Config config;
    config.limits.message_bytes = 16 << 10;
    sim::reset(config);
    Pair pair;
    Job job(pair, kWrite, {2 << 20}, {2 << 20});
    pair.left->start(job.transfer);
    EXPECT_FALSE(pair.left.try_send(pattern(8, 1)));
    pair.run_until([&] { return pair.left.writable == 1; });
    ASSERT_TRUE(pair.left.try_send(pattern(8, 1)));
    pair.run_until([&] { return !pair.right.frames.empty(); });
    EXPECT_TRUE(job.arrived());
}

TEST_F(Rules, NoBufferIsLeftBehindAnUnsignalledTail) {
    Pair pair;
    ASSERT_TRUE(pair.left.try_send(pattern(1000, 1), {.more = true}));
    ASSERT_TRUE(pair.left.try_send(pattern(8, 2)));
    for (const sim::QueuePairInfo& queue : sim::queue_pairs()) EXPECT_EQ(queue.unsignalled_tail, 0U);
}

TEST_F(Rules, AnIdleConnectionSendsNoNoops) {
    Pair pair(with_window(2));
    pair.send(pair.left, pattern(8, 1));
    for (int turn = 0; turn < 10; ++turn) pair.a.turn(), pair.b.turn();
    EXPECT_EQ(pair.b.count("verbs_noops"), 1U);
    EXPECT_EQ(pair.a.count("verbs_noops"), 0U);
}

TEST_F(Rules, AFrameMayOvertakeTheEstablishedEvent) {
    const Network network;
    End left, right;
    network.dial(left);
    right.adopt(network.b.link->accept(network.await_request(), bytes_of("welcome")));
    network.a.turn();
    ASSERT_TRUE(left.try_send(pattern(8, 1)));
    network.b.poll();
    EXPECT_EQ(right.frames.size(), 1U);
    network.b.turn();
    EXPECT_TRUE(right.up && !right.down);
}

TEST_F(Rules, TheAcceptingSideWaitsForTheHello) {
    const Network network;
    End left, right;
    network.dial(left);
    right.adopt(network.b.link->accept(network.await_request(), bytes_of("welcome")));
    network.b.turn();
    EXPECT_FALSE(right.try_send(pattern(8, 1)));
    network.run_until([&] { return right.writable == 1; });
    EXPECT_TRUE(right.try_send(pattern(8, 1)));
}

// The impostor knows a key, and reads as soon as it has accepted.
TEST_F(Rules, AnAcceptorReachesNoMemoryUntilTheCallerHasKeptTheConnection) {
    if (Host().is_iwarp()) GTEST_SKIP() << "on iWARP the kernel readies the queue pair";
    for (const bool kept : {false, true}) {
        const Network network;
        const Pieces secret(&network.a, {64}, Access::remote_read, 1);
        const Pieces loot(&network.b, {64}, Access::local_write, 2);
        End caller, impostor;
        network.dial(caller);
        impostor.adopt(network.b.link->accept(network.await_request(), bytes_of("no proof")));
        Fragment source, sink;
        secret.describe(&source, true);
        loot.describe(&sink, false);
        ibv_sge entry{sink.address, uint32_t(sink.length), sink.key};
        ibv_send_wr read{.wr_id = 1, .sg_list = &entry, .num_sge = 1, .opcode = IBV_WR_RDMA_READ};
        read.wr.rdma = {source.address, source.key};
        ibv_send_wr* refused = nullptr;
        ASSERT_EQ(ibv_post_send(sim::find_queue_pair(accepting_queue_pair()), &read, &refused), 0);

        network.a.link->service(now());
        for (const LinkEvent& event : network.a.link->poll()) caller.note(event);
        ASSERT_TRUE(caller.up);
        EXPECT_EQ(text_of(caller->greeting()), "no proof");
        if (!kept) caller.connection.reset();
        network.a.turn();
        EXPECT_EQ(loot.joined() == secret.joined(), kept);
    }
}

TEST_F(Rules, AnAcceptThatWasTakenBackBeforeTheCallerLookedGivesNoUp) {
    const Network network;
    End caller;
    network.dial(caller);
    network.b.link->accept(network.await_request(), bytes_of("welcome")).reset();
    network.run_until([&] { return caller.down; });
    EXPECT_EQ(caller.up, network.a.is_iwarp());
    EXPECT_EQ(caller->fault.code, FI_ECONNRESET);
}

TEST_F(Rules, AnEventWakesOnlyTheLinkThatItConcerns) {
    const Pair pair;
    const std::deque<Host> bystanders(3);
    for (const Host& host : bystanders) host.turn();
    sim::fail_queue_pair(accepting_queue_pair());
    for (const Host& host : bystanders) EXPECT_FALSE(is_readable(host.link->service_fd()));
}

// Linux lets a descriptor be watched through at most 100 chains of three epoll sets, as the service thread
// has.
TEST_F(Rules, ManyLinksOnOneAdapterCanBeWatched) {
    rlimit files{};
    getrlimit(RLIMIT_NOFILE, &files);
    files.rlim_cur = files.rlim_max;
    setrlimit(RLIMIT_NOFILE, &files);
    const std::deque<Host> hosts(110);
    const std::deque<FdSet> domains(hosts.size());
    const FdSet service;
    for (size_t index = 0; index < hosts.size(); ++index) {
        domains[index].add(hosts[index].link->service_fd());
        service.add(domains[index].fd());
    }
}

TEST_F(Rules, RefusedCallersGetFewLogLines) {
    const Network network;
    testing::internal::CaptureStderr();
    for (int call = 0; call < 100; ++call) {
        End caller;
        network.dial(caller, "");
        network.run_until([&] { return !network.listener->next() && caller.down; });
        EXPECT_EQ(caller->fault.code, FI_ECONNREFUSED);
    }
    const std::string log = testing::internal::GetCapturedStderr();
    EXPECT_EQ(std::count(log.begin(), log.end(), '\n'), 20) << log;
}

TEST_F(Rules, ConnectsInFlightAreCapped) {
    const Network network;
    const TimePoint time = now();
    std::deque<End> callers(100);
    for (End& end : callers) network.dial(end);
    network.a.link->service(time);
    EXPECT_EQ(sim::queue_pairs().size(), 64U);
    callers.erase(callers.begin(), callers.begin() + 10);
    EXPECT_TRUE(is_readable(network.a.link->service_fd()));
    network.a.link->service(time);
    network.a.link->service(time);
    EXPECT_EQ(sim::queue_pairs().size(), 64U);
}

TEST_F(Rules, UnansweredConnectsLetTheNextOnesGoAndAProbeGoesFirst) {
    const Network network;
    std::deque<End> callers(200);
    for (End& end : callers) network.dial(end);
    End probe;
    probe.adopt(network.a.link->connect(network.a.address(), network.b.address(), bytes_of("hello")));
    const TimePoint start = now();
    const TimePoint due = network.a.link->service(start);
    EXPECT_LE(due - start, std::chrono::milliseconds(100));
    for (int turn = 0; turn < 3; ++turn) network.a.link->service(due);
    network.a.poll();
    EXPECT_TRUE(probe.down);
    probe.connection.reset();
    EXPECT_EQ(sim::queue_pairs().size(), 128U);
}

TEST_F(Rules, ManyPeersShareASmallCompletionQueue) {
    sim::Config config;
    config.limits.completion_entries = 511;
    sim::reset(config);
    Crowd crowd(40, with_window(4));
    crowd.flood(100, 8);
    std::deque<Job> jobs;
    for (End& end : crowd.callers) {
        for (int count = 0; count < 30; ++count) {
            Job& job = jobs.emplace_back(crowd, kWrite, std::vector<size_t>{8}, std::vector<size_t>{8}, true);
            job.transfer.quiet = true;
            end->start(job.transfer);
        }
    }
    EXPECT_GT(crowd.a.count("verbs_budget_waits"), 0U);
    for (const End& end : crowd.callers) crowd.run_until([&] { return end.finished.size() == 30; });
    for (const Job& job : jobs) EXPECT_TRUE(job.arrived());
    // An error completes every request, signalled or not, and must not overrun the queue.
    for (End& end : crowd.callers) end.try_send(pattern(8, 1));
    for (const sim::QueuePairInfo& queue : sim::queue_pairs()) sim::fail_queue_pair(queue.number);
    for (const End& end : crowd.callers) crowd.run_until([&] { return end.down; });
}

TEST_F(Rules, TheCompletionQueueGrowsWithPrivateReceives) {
    Settings settings = with_window(1024);
    settings.receive_buffers = ReceiveBuffers::strict;
    Crowd crowd(34, settings);
    for (const sim::QueuePairInfo& queue : sim::queue_pairs()) sim::fail_queue_pair(queue.number);
    for (const End& end : crowd.callees) crowd.run_until([&] { return end.down; });
}

TEST_F(Rules, SendersWaitForBuffersUnderAMemlockLimit) {
    sim::reset({.memlock_bytes = 3 << 20});
    const bool strict = Host().is_strict();
    Crowd crowd(strict ? 2 : 8, with_window(64));
    crowd.flood(200, 8000);
    EXPECT_GT(crowd.a.count("verbs_buffer_waits"), 0U);
}

TEST_F(Rules, ReceiveBuffersGrowWithDemand) {
    Crowd crowd(8, Settings::from_environment());
    const Meter meter(crowd.b);
    crowd.flood(500, 8);
    EXPECT_EQ(meter("verbs_shared_receives") > 0, !crowd.b.is_strict());
    EXPECT_EQ(sim::counters().slow_rnr_waits, 0U);
}

TEST_F(Rules, ClosingLosesNoSharedBuffer) {
    const Network network;
    std::vector<size_t> posted;
    for (int round = 0; round < 30; ++round) {
        End left, right;
        network.connect(left, right);
        network.b.turn();
        posted.push_back(sim::queue_pairs().back().receives_posted);
        for (int frame = 0; frame < 12; ++frame) ASSERT_TRUE(left.try_send(pattern(2000, frame)));
    }
    EXPECT_EQ(posted.front(), posted.back());
}

TEST_F(Rules, AMalformedFrameEndsItsConnectionAlone) {
    const std::pair<Data, const char*> cases[] = {
        {frame_of(FrameType::data, 0, 0), "shorter"},
        {frame_of(FrameType::data, 0, 7), "shorter"},
        {frame_of(FrameType(9), 0), "unknown type"},
        {frame_of(FrameType::hello, 0, 20), "unknown type"},
        {frame_of(FrameType::data, 1), "more credits"},
        {frame_of(FrameType::noop, 0), "NOOP"},
        {frame_of(FrameType::noop, 60000), "NOOP"},
        {frame_of(FrameType::data, 0, verbs::kBufferSize + 1), "longer"}};
    Pair bystanders;
    for (const auto& [frame, reason] : cases) {
        End left, right;
        bystanders.connect(left, right);
        ASSERT_TRUE(left.try_send(pattern(8, 1)));
        sim::inject_frame(accepting_queue_pair(), frame);
        left.try_send(pattern(8, 2));
        bystanders.run_until([&] { return left.down && right.down; });
        EXPECT_EQ(right->fault.code, EPROTO);
        EXPECT_NE(right->fault.reason.find(reason), std::string::npos) << right->fault.reason;
        EXPECT_EQ(right.frames.size(), 1U);
    }
    exchange_at_random(bystanders, 1, 50);
}

TEST_F(Rules, AFrameWithoutACreditIsRefused) {
    Pair pair(with_window(2));
    for (int frame = 0; frame < 3; ++frame)
        sim::inject_frame(accepting_queue_pair(), frame_of(FrameType::data, 0));
    pair.run_until([&] { return pair.right.down; });
    EXPECT_EQ(pair.right->fault.code, EPROTO);
    EXPECT_EQ(pair.right.frames.size(), 2U);
}

TEST_F(Rules, SharedBuffersAreRefusedWhereTheyCannotWork) {
    sim::Config config;
    config.limits.shared_receive_queues = false;
    sim::reset(config);
    Settings settings = Settings::defaults();
    EXPECT_EQ(Host(settings).count("verbs_shared_receives"), 0U);
    settings.receive_buffers = ReceiveBuffers::shared;
    EXPECT_THROW(Host{settings}, Failure);
}

TEST(Handshake, OnlyAWholeOneOfThisVersionIsWellFormed) {
    const verbs::Scratch scratch{0x0102030405060708, 0x0a0b0c0d};
    const verbs::Handshake whole(0x0140, bytes_of("hi"), {0x2038, true, false, bytes_of("end")}, &scratch);
    const Bytes wire(whole.data(), whole.size());
    EXPECT_EQ(text_of(wire),
              "\xb3\x02\x40\x81\x38\x20hi\x08\x07\x06\x05\x04\x03\x02\x01\x0d\x0c\x0b\x0a\x03"
              "end");
    for (size_t size = 0; size <= wire.size(); ++size) {
        const verbs::Handshake part(wire.first(size));
        EXPECT_EQ(part.well_formed(), size >= 8);
        EXPECT_EQ(part.scratch().has_value(), size >= 20);
        EXPECT_EQ(text_of(part.preamble().trailer), size == wire.size() ? "end" : "");
    }
    Data changed(wire.begin(), wire.end());
    changed.resize(196);
    changed[1] = std::byte{kMaxGreeting + 1};
    EXPECT_TRUE(verbs::Handshake(changed).greeting().empty());
    for (const unsigned window : {1, 1025})
        EXPECT_FALSE(verbs::Handshake(window, bytes_of("hi")).has_usable_limits());
}

} // namespace
} // namespace ibx::verbs_test
