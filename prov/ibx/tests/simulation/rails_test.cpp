// Hosts with several ports: striping, failover, first contact, a rail's return, and what the operator sees.
#include <algorithm>

#include "simulation/hosts.h"

namespace ibx::simulation {
namespace {

// The adapters of two hosts that have two ports each.
constexpr int kFirstOfA = 0;
constexpr int kFirstOfB = 1;
constexpr int kSecondOfA = 2;
constexpr int kSecondOfB = 3;
constexpr std::initializer_list<int> kAllPorts{kFirstOfA, kFirstOfB, kSecondOfA, kSecondOfB};

constexpr size_t kStreamLength = 32;
constexpr size_t kOnlyProbes = 4 * kKiB;
constexpr Span kReturnLimit = 9s; // probes of a lost rail are at most 8 s apart

struct Plan {
    std::vector<size_t> ports{2, 2};
    Wiring wiring = Wiring::one_subnet;
    std::vector<sim::PortShape> shapes;
    const char* rails = "auto";
    fi_ep_type type = FI_EP_RDM;
    uint16_t port_of_b = 0;
    bool reports_psn = true;
    size_t memlock = SIZE_MAX; // for both nodes together
};

enum class Traffic { messages, reads, writes };

struct PathFault {
    const char* name;
    void (*set)(int adapter, bool working);
    Span limit; // for traffic to move to another rail
};

void set_adapter(int adapter, bool present) {
    if (present) return sim::restore_adapter(adapter);
    sim::remove_adapter(adapter);
}

constexpr PathFault kPortDown{"port down", sim::set_port, 100ms};
constexpr PathFault kRemoval{"adapter removed", set_adapter, 100ms};
constexpr PathFault kSilentCut{"cable cut", sim::set_cable, 2s};

// Nodes A and B on two hosts, whose adapters take as long as real ones, with the default peer timeout.
class Job {
public:
    explicit Job(const Plan& plan = {})
        : plan_(plan),
          hosts_(plan.ports, plan.wiring),
          stage_(hosts_.configure({.ports = plan.shapes,
                                   .memlock_bytes = plan.memlock,
                                   .retry_stretch = 1,
                                   .reports_psn = plan.reports_psn,
                                   .limit_rates = true})) {
        stage_.set("FI_IBX_PEER_TIMEOUT", "30s");
        a = open(0);
        if (plan.type == FI_EP_RDM) {
            b = open(1, plan.port_of_b);
            to_b = a->insert(b->name());
        } else {
            const OnHost host(hosts_.adapters_of(1), plan.rails);
            Listener listener(on_adapter(1, {.type = FI_EP_MSG}));
            b = connect(*a, listener, listener.name());
        }
        region_ = b->expose(remote_);
    }

    std::unique_ptr<Node> open(int host, uint16_t port = 0) const {
        const OnHost on_host(hosts_.adapters_of(host), plan_.rails);
        return std::make_unique<Node>(on_adapter(host, {.type = plan_.type}, port));
    }

    // Makes every connection that large transfers need.
    void warm_up() {
        stream(Traffic::messages);
        pass(100ms);
    }

    // Moves 32 MiB, and gives the rate in Gb/s.
    double stream(Traffic traffic) {
        const Buffer source = traffic == Traffic::reads ? remote_ : local_;
        const Buffer sink = traffic == Traffic::reads ? local_ : remote_;
        fill(source, ++seed_);
        const Span start = elapsed();
        std::vector<Operation> at_a;
        std::vector<Operation> at_b;
        for (size_t count = 0; count < kStreamLength; ++count) {
            if (traffic == Traffic::reads) {
                at_a.push_back(a->read(to_b, local_, region_.remote));
            } else if (traffic == Traffic::writes) {
                at_a.push_back(a->write(to_b, local_, region_.remote, FI_DELIVERY_COMPLETE));
            } else {
                at_b.push_back(b->receive(remote_, 1));
                at_a.push_back(a->send(to_b, local_, 1));
            }
        }
        for (const Operation operation : at_a) a->finish(operation);
        for (const Operation operation : at_b) b->finish(operation);
        check_pattern(sink, seed_);
        return 8.0 * kStreamLength * kMiB / double((elapsed() - start).count());
    }

    // The part of a stream that goes through the adapter.
    double share_of(int adapter, Traffic traffic = Traffic::messages) {
        const uint64_t before = sim::bytes_through(adapter);
        stream(traffic);
        return double(sim::bytes_through(adapter) - before) / (kStreamLength * kMiB);
    }

    // Strikes while large messages are on their way, sends small ones after them, and gives the time until
    // all have arrived.
    Span send_through(const std::function<void()>& fault) {
        constexpr size_t kCount = 8;
        std::vector<Bytes> messages;
        std::vector<Bytes> buffers;
        std::vector<Operation> receives;
        std::vector<Operation> sends;
        for (size_t index = 0; index < kCount; ++index) {
            messages.push_back(pattern(index < kCount / 2 ? kMiB : 8, index));
            receives.push_back(b->receive(buffers.emplace_back(messages.back().size()), 0, ~uint64_t{0}));
        }
        const auto send_next = [&] { sends.push_back(a->send(to_b, messages[sends.size()], sends.size())); };
        const uint64_t before = bytes_at_a();
        while (sends.size() < kCount / 2) send_next();
        wait_until("data is on its way", [&] { return bytes_at_a() > before + kMiB / 2; });
        fault();
        const Span start = elapsed();
        while (sends.size() < kCount) send_next();
        for (size_t index = 0; index < kCount; ++index) {
            EXPECT_EQ(b->finish(receives[index]).tag, index);
            a->finish(sends[index]);
            check_pattern(buffers[index], index);
        }
        return elapsed() - start;
    }

    // Strikes when the start of a write has landed, which the target reuses at once. Gives the write's error.
    int write_through(const std::function<void()>& fault) {
        const Buffer start = remote_.first(4 * kKiB);
        fill(local_, ++seed_);
        const Operation written = a->write(to_b, local_, region_.remote, FI_DELIVERY_COMPLETE);
        wait_until("the write has begun to land", [&] { return has_pattern(start, seed_); });
        std::ranges::fill(start, kBlank);
        fault();
        const int error = a->outcome(written).err;
        pass(1min);
        EXPECT_TRUE(is_blank(start));
        EXPECT_TRUE(error != 0 ||
                    std::ranges::equal(local_.subspan(start.size()), remote_.subspan(start.size())));
        return error;
    }

    Operation start_write(size_t size) {
        return a->write(to_b, local_.first(size), region_.remote, FI_DELIVERY_COMPLETE);
    }

    Span time_a_small_message() {
        const Span start = elapsed();
        exchange(*a, to_b, *b, 8);
        return elapsed() - start;
    }

    void close_b() {
        region_ = {};
        b.reset();
    }

    void expect_no_error_entry() {
        pass(1min);
        EXPECT_EQ(a->pending() + b->pending(), 0U) << log.text();
    }

private:
    [[nodiscard]] uint64_t bytes_at_a() const {
        uint64_t bytes = 0;
        for (const int adapter : hosts_.adapters_of(0)) bytes += sim::bytes_through(adapter);
        return bytes;
    }

    Plan plan_;
    Hosts hosts_;
    Stage stage_;
    Mapping local_{kMiB};
    Mapping remote_{kMiB};
    uint64_t seed_ = 0;

public:
    LogCapture log;
    std::unique_ptr<Node> a;
    std::unique_ptr<Node> b;
    fi_addr_t to_b = FI_ADDR_UNSPEC;

private:
    Region region_; // closes before B does
};

double rate_of(const Plan& plan, Traffic traffic) {
    Job job(plan);
    job.warm_up();
    job.stream(traffic);
    return job.stream(traffic);
}

std::vector<sim::PortShape> with_second_rail_at(unsigned gigabits) {
    return {{}, {}, {.gigabits = gigabits}, {.gigabits = gigabits}};
}

void expect_in_time(Span pause, const PathFault& fault) {
    std::printf("%s: a pause of %ld ms\n", fault.name, long(pause / 1ms));
    EXPECT_LE(pause, fault.limit);
}

// Runs the check for each kind of fault on each of the adapters.
void for_each_fault(std::initializer_list<int> adapters,
                    const std::function<void(const PathFault&, int adapter)>& check) {
    for (const PathFault& fault : {kPortDown, kRemoval, kSilentCut}) {
        for (const int adapter : adapters) {
            SCOPED_TRACE(std::string(fault.name) + " at sim" + std::to_string(adapter));
            EXPECT_NO_THROW(check(fault, adapter));
        }
    }
}

TEST(Striping, TwoEqualRailsNearlyDoubleTheRate) {
    for (const Traffic traffic : {Traffic::messages, Traffic::reads, Traffic::writes}) {
        SCOPED_TRACE("traffic " + std::to_string(int(traffic)));
        const double one = rate_of({.rails = "1"}, traffic);
        EXPECT_NEAR(one, 97.5, 2.5);
        for (const Wiring wiring : {Wiring::one_subnet, Wiring::separate_rails}) {
            const double gain = rate_of({.wiring = wiring}, traffic) / one;
            std::printf("two rails give %.3f times one\n", gain);
            EXPECT_GE(gain, 1.9);
        }
    }
}

TEST(Striping, UnequalRailsGiveNearlyTheirSum) {
    for (const Traffic traffic : {Traffic::messages, Traffic::reads, Traffic::writes}) {
        const double share = rate_of({.shapes = with_second_rail_at(40)}, traffic) / 140;
        std::printf("unequal rails give %.3f of their sum\n", share);
        EXPECT_GE(share, 0.9) << "traffic " << int(traffic);
    }
}

TEST(Striping, AMuchSlowerPortCarriesNothingUntilTheFastOneFails) {
    Job job({.wiring = Wiring::separate_rails, .shapes = with_second_rail_at(10)});
    job.warm_up();
    job.stream(Traffic::writes);
    EXPECT_LT(sim::bytes_through(kSecondOfA), kOnlyProbes);
    sim::set_port(kFirstOfA, false);
    EXPECT_GE(job.share_of(kSecondOfA), 1.0);
    sim::set_port(kFirstOfA, true);
    pass(kReturnLimit);
    job.warm_up();
    EXPECT_LT(job.share_of(kSecondOfA), 0.01);
}

TEST(Striping, AThirdPortStandsByUnlessItIsAskedFor) {
    EXPECT_NEAR(rate_of({.ports = {3, 3}}, Traffic::messages), 195, 5);
    EXPECT_GE(rate_of({.ports = {3, 3}, .rails = "3"}, Traffic::messages), 0.9 * 300);
}

TEST(Striping, WorksOnConnectedEndpoints) { EXPECT_GE(rate_of({.type = FI_EP_MSG}, Traffic::messages), 190); }

TEST(Striping, HostsMayHaveDifferentNumbersOfPorts) {
    for (const Wiring wiring : {Wiring::one_subnet, Wiring::separate_rails}) {
        for (const std::vector<size_t>& ports : {std::vector<size_t>{1, 2}, {2, 1}, {3, 2}, {2, 3}}) {
            EXPECT_GE(rate_of({.ports = ports, .wiring = wiring}, Traffic::messages),
                      95.0 * std::min(ports[0], ports[1]))
                << ports[0] << " and " << ports[1] << " ports, wiring " << int(wiring);
        }
    }
}

TEST(Striping, SmallMessagesMakeNoSecondQueuePair) {
    Job job;
    for (const size_t size : {size_t{8}, 16 * kKiB, 255 * kKiB}) exchange(*job.a, job.to_b, *job.b, size);
    pass(1min);
    EXPECT_EQ(sim::counters().connections, 1U);
    job.warm_up();
    EXPECT_EQ(connections_of(*job.a).size(), 2U);
    EXPECT_EQ(sim::live_objects().queue_pairs, 4U);
}

TEST(Failover, TransfersOnTheirWayMoveToTheOtherRailInTime) {
    for (const fi_ep_type type : {FI_EP_RDM, FI_EP_MSG}) {
        for (const Wiring wiring : {Wiring::one_subnet, Wiring::separate_rails}) {
            SCOPED_TRACE("type " + std::to_string(type) + ", wiring " + std::to_string(int(wiring)));
            for_each_fault(kAllPorts, [&](const PathFault& fault, int adapter) {
                Job job({.wiring = wiring, .type = type});
                job.warm_up();
                expect_in_time(job.send_through([&] { fault.set(adapter, false); }), fault);
                job.stream(Traffic::reads);
                job.stream(Traffic::writes);
                job.expect_no_error_entry();
            });
        }
    }
}

TEST(Failover, AWriteGoesOnFromWhereThePsnSaysAndNeverLandsTwice) {
    const bool iwarp = sim::personality_from_environment() == sim::Personality::iwarp;
    for (const bool reports_psn : {true, false}) {
        for_each_fault(kAllPorts, [=](const PathFault& fault, int adapter) {
            Job job({.reports_psn = reports_psn});
            job.warm_up();
            const int error = job.write_through([&] { fault.set(adapter, false); });
            const bool target_removed =
                fault.set == set_adapter && (adapter == kFirstOfB || adapter == kSecondOfB);
            const bool in_doubt = error == FI_ECONNABORTED || (iwarp && error == FI_EACCES);
            EXPECT_TRUE(error == 0 || (in_doubt && (iwarp || !reports_psn || target_removed)))
                << fi_strerror(error);
            job.stream(Traffic::writes);
            job.expect_no_error_entry();
        });
    }
}

TEST(Failover, AConnectionThatOnlyHadSmallMessagesMovesInTime) {
    for_each_fault({kFirstOfA, kFirstOfB}, [](const PathFault& fault, int adapter) {
        Job job({.wiring = Wiring::separate_rails});
        job.time_a_small_message();
        pass(10s);
        fault.set(adapter, false);
        expect_in_time(job.time_a_small_message(), fault);
        job.expect_no_error_entry();
    });
}

TEST(Failover, AFailedCompletionQueueCostsNoOperation) {
    for (const int adapter : kAllPorts) {
        Job job;
        job.warm_up();
        EXPECT_LE(job.send_through([=] { sim::fail_completion_queues(adapter); }), 100ms) << adapter;
        job.expect_no_error_entry();
    }
}

TEST(Failover, AHostWithOnePortFollowsItsPeerToAnother) {
    Job job({.ports = {1, 2}});
    job.warm_up();
    EXPECT_LE(job.send_through([] { sim::set_port(kFirstOfB, false); }), kPortDown.limit);
    job.expect_no_error_entry();
}

TEST(Failover, TwoCablesAreCutInTurnWithARepairBetween) {
    Job job({.wiring = Wiring::separate_rails});
    job.warm_up();
    for (const int adapter : {kFirstOfA, kSecondOfB}) {
        EXPECT_LE(job.send_through([=] { sim::set_cable(adapter, false); }), kSilentCut.limit);
        pass(1min);
        sim::set_cable(adapter, true);
        pass(kReturnLimit);
    }
    job.expect_no_error_entry();
}

TEST(Failover, AnOnlyCableMayBeCutForHalfThePeerTimeout) {
    for (const fi_ep_type type : {FI_EP_RDM, FI_EP_MSG}) {
        Job job({.ports = {1, 1}, .type = type});
        job.warm_up();
        job.send_through([] {
            sim::set_cable(kFirstOfA, false);
            pass(15s);
            sim::set_cable(kFirstOfA, true);
        });
        job.expect_no_error_entry();
    }
}

TEST(Failover, WithNoRailLeftOperationsFailAfterThePeerTimeout) {
    for (const fi_ep_type type : {FI_EP_RDM, FI_EP_MSG}) {
        Job job({.type = type});
        job.warm_up();
        for (const int adapter : {kFirstOfB, kSecondOfB}) sim::set_cable(adapter, false);
        const Span start = elapsed();
        EXPECT_EQ(job.a->outcome(job.a->send(job.to_b, {}, 1, FI_DELIVERY_COMPLETE)).err, FI_ETIMEDOUT);
        EXPECT_GE(elapsed() - start, 30s);
        EXPECT_LE(elapsed() - start, 40s);
    }
}

TEST(Failover, NeedsNoCallFromThePeer) {
    Job job;
    job.warm_up();
    job.b->pause();
    sim::set_cable(kFirstOfB, false);
    const Bytes message = pattern(kMiB, 1);
    const Operation sent = job.a->send(job.to_b, message, 1);
    pass(10min);
    EXPECT_EQ(job.a->pending(), 0U);
    job.b->resume();
    Bytes buffer = blank(kMiB);
    job.b->finish(job.b->receive(buffer, 1));
    job.a->finish(sent);
    check_pattern(buffer, 1);
}

TEST(Failover, DoesNotWaitForAPeerThatHasClosed) {
    for (const fi_ep_type type : {FI_EP_RDM, FI_EP_MSG}) {
        Job job({.type = type});
        job.warm_up();
        const Bytes message = pattern(kMiB, 1);
        const Operation unmatched = job.a->send(job.to_b, message, 2);
        pass(100ms);
        job.close_b();
        const Span start = elapsed();
        EXPECT_NE(job.a->outcome(unmatched).err, 0);
        EXPECT_LE(elapsed() - start, 100ms);
    }
}

// Nobody hears of the close, so it is as a crash. The other rail shows that nobody listens any more.
TEST(Failover, DoesNotWaitForAPeerThatDiedInAnOutage) {
    Job job;
    job.warm_up();
    const Bytes message = pattern(kMiB, 1);
    const Operation unmatched = job.a->send(job.to_b, message, 2);
    pass(100ms);
    for (const int adapter : {kFirstOfB, kSecondOfB}) sim::set_cable(adapter, false);
    job.close_b();
    sim::set_cable(kSecondOfB, true);
    const Span start = elapsed();
    EXPECT_EQ(job.a->outcome(unmatched).err, FI_ECONNRESET);
    EXPECT_LE(elapsed() - start, 10s);
}

// Giving up the queue pair would fail the write, and waiting may not.
TEST(Failover, WaitsOutAShortOutageForAWriteThatCouldNotBeResumed) {
    for (const bool both : {false, true}) {
        Job job({.wiring = Wiring::separate_rails, .reports_psn = false});
        job.warm_up();
        sim::set_cable(kFirstOfA, false);
        sim::set_cable(kSecondOfA, !both);
        const Operation written = job.start_write(64);
        job.b->inject(job.b->insert(job.a->name()), {}, 1); // so that B finds the path silent too
        pass(3s);
        for (const int adapter : {kFirstOfA, kSecondOfA}) sim::set_cable(adapter, true);
        EXPECT_EQ(job.a->outcome(written).err, 0) << "both: " << both;
    }
}

constexpr int kNobodyListens = 8; // the reasons of a reject
constexpr int kNoResources = 3;

TEST(Failover, DoesNotTakeAStrangersRefusalForThePeersEnd) {
    Job job({.wiring = Wiring::separate_rails});
    for (const int adapter : {kSecondOfA, kSecondOfB}) sim::refuse_requests(adapter, kNobodyListens);
    job.warm_up();
    job.send_through([] {
        sim::set_cable(kFirstOfA, false);
        pass(15s);
        sim::set_cable(kFirstOfA, true);
    });
}

TEST(Failover, AsksAgainAfterARejectForWantOfResources) {
    if (sim::personality_from_environment() == sim::Personality::iwarp)
        GTEST_SKIP() << "iWARP gives no reasons";
    Job job({.ports = {1, 1}});
    job.warm_up();
    job.send_through([&] {
        for (const int adapter : {kFirstOfA, kFirstOfB}) sim::refuse_requests(adapter, kNoResources);
        sim::fail_queue_pair(queue_pair_of(*job.a));
        pass(1s);
        for (const int adapter : {kFirstOfA, kFirstOfB}) sim::refuse_requests(adapter, 0);
    });
}

TEST(Failover, DoesNotWaitOutThePauseAfterARefusedStripe) {
    Job job({.ports = {3, 3}, .wiring = Wiring::separate_rails});
    sim::refuse_requests(kSecondOfB, kNobodyListens);
    for (int count = 0; count < 450; ++count) {
        job.a->finish(job.start_write(256 * kKiB));
        pass(100ms);
    }
    sim::set_port(kFirstOfA, false);
    EXPECT_LE(job.time_a_small_message(), kPortDown.limit);
}

// On iWARP a queue pair is open before its answer has been read.
TEST(Failover, TakesNoFrameFromAnAnswerWithAWrongProof) {
    constexpr size_t kProofAt = 6;
    Job job({.ports = {1, 1}});
    job.time_a_small_message();
    pass(5s);
    const uint32_t old_pair = queue_pair_of(*job.a);
    std::vector<std::byte> message(32); // a data frame that is an empty eager message with tag 0
    message[0] = message[8] = message[9] = std::byte{1};
    const Operation received = job.a->receive({}, 0);

    sim::on_accept([](std::vector<std::byte>& data) { data[kProofAt] ^= std::byte{1}; });
    size_t injected = 0;
    sim::on_point([&](sim::Point point) {
        for (const sim::QueuePairInfo& pair : sim::queue_pairs()) {
            const bool is_open =
                pair.adapter == kFirstOfA && pair.connector && pair.ready && pair.number != old_pair;
            if (point == sim::Point::before_poll && is_open && injected++ == 0)
                sim::inject_frame(pair.number, message);
        }
    });
    sim::fail_queue_pair(old_pair);
    pass(2s);
    sim::on_point({});
    sim::on_accept({});
    EXPECT_EQ(injected > 0, sim::personality_from_environment() == sim::Personality::iwarp);
    job.time_a_small_message();
    EXPECT_FALSE(job.a->has_finished(received));
}

TEST(Failover, TheRestOfAWriteGoesByFramesIfItsMemoryCannotBePinnedTwice) {
    if (sim::personality_from_environment() == sim::Personality::iwarp) GTEST_SKIP() << "iWARP has no PSN";
    const Mapping local(4 * kMiB), remote(4 * kMiB);
    fill(local, 1);
    size_t served = 0;
    for (size_t limit = 14; limit <= 24; ++limit) {
        SCOPED_TRACE(std::to_string(limit) + " MiB");
        std::ranges::fill(remote, kBlank);
        Job job({.memlock = limit * kMiB});
        job.warm_up();
        const Region region = job.b->expose(remote);
        const Operation written = job.a->write(job.to_b, local, region.remote, FI_DELIVERY_COMPLETE);
        const Buffer start = remote.first(4 * kKiB);
        wait_until("the write has begun to land", [&] { return has_pattern(start, 1); });
        std::ranges::fill(start, kBlank);
        sim::set_port(kFirstOfA, false);
        job.a->finish(written);
        EXPECT_TRUE(is_blank(start));
        EXPECT_TRUE(std::ranges::equal(local.subspan(start.size()), remote.subspan(start.size())));
        served += job.b->statistic("served_rma_ops");
        EXPECT_TRUE(job.b->statistic("served_rma_ops") == 0 ||
                    !job.log.lines_with("cannot register").empty());
    }
    EXPECT_GT(served, 0U);
}

TEST(Failover, ARefusedWriteFailsNoOther) {
    if (sim::personality_from_environment() == sim::Personality::iwarp) GTEST_SKIP() << "iWARP has no PSN";
    Bytes local = pattern(64 * kKiB, 1), remote = blank(local.size());
    Job job({.ports = {1, 1}});
    job.warm_up();
    const Region region = job.b->expose(remote);
    const Operation refused = job.a->write(job.to_b, local, region.remote + 1, FI_DELIVERY_COMPLETE);
    const Operation allowed = job.a->write(job.to_b, local, region.remote, FI_DELIVERY_COMPLETE);
    EXPECT_EQ(job.a->outcome(refused).err, FI_EACCES);
    job.a->finish(allowed);
    check_pattern(remote, 1);
}

TEST(Failover, FindsAPeerDeadAsSoonAsAShortOutageEnds) {
    Job job;
    job.warm_up();
    for (const int adapter : kAllPorts) sim::set_cable(adapter, false);
    const Operation sent = job.a->send(job.to_b, {}, 1, FI_DELIVERY_COMPLETE);
    job.close_b();
    pass(2s);
    for (const int adapter : kAllPorts) sim::set_cable(adapter, true);
    const Span start = elapsed();
    EXPECT_EQ(job.a->outcome(sent).err, FI_ECONNRESET);
    EXPECT_LE(elapsed() - start, 3s);
}

TEST(Failover, ACancelWaitsOutAnOutageAndHarmsNoOtherSend) {
    Job job({.ports = {1, 1}});
    job.warm_up();
    Bytes message = pattern(kMiB, 1), buffer = blank(kMiB);
    const Operation cancelled = job.a->send(job.to_b, message, 1), other = job.a->send(job.to_b, message, 2);
    pass(100ms);
    sim::set_cable(kFirstOfA, false);
    check(fi_cancel(&job.a->ep()->fid, cancelled));
    pass(15s);
    sim::set_cable(kFirstOfA, true);
    job.b->finish(job.b->receive(buffer, 2));
    EXPECT_EQ(job.a->outcome(cancelled).err, FI_ECANCELED);
    job.a->finish(other);
}

TEST(Failover, OneLostProbeIsNoCut) {
    Job job({.wiring = Wiring::separate_rails});
    job.warm_up();
    pass(5s);
    job.send_through([] {
        sim::set_cable(kFirstOfA, false);
        pass(500ms); // after the first probe has gone, and before the second
        sim::set_cable(kFirstOfA, true);
    });
    job.expect_no_error_entry();
    EXPECT_EQ(job.a->statistic("resumes") + job.b->statistic("resumes"), 0U) << job.log.text();
}

TEST(Failover, ServesAnEndpointAtAChosenPortOfTheWildcardAddress) {
    const Hosts hosts({2, 2}, Wiring::separate_rails);
    const Stage stage(hosts.configure({.retry_stretch = 1}));
    const auto open = [&](int host, const char* port) {
        const OnHost on_host(hosts.adapters_of(host));
        Info info = first_info(hints_for({}).get(), "0.0.0.0", port, FI_SOURCE);
        return std::make_unique<Node>(std::make_shared<Domain>(std::move(info)), Options{});
    };
    const auto a = open(0, "0");
    const auto b = open(1, "7000");
    EXPECT_EQ(b->name().port(), 7000);
    const fi_addr_t to_b = a->insert(b->name());
    exchange(*a, to_b, *b, kMiB);
    sim::set_port(kFirstOfB, false);
    exchange(*a, to_b, *b, kMiB);
}

TEST(FirstContact, WorksForAnEndpointThatOpensWhileARailIsLost) {
    for_each_fault({kFirstOfA}, [](const PathFault& fault, int adapter) {
        Job job;
        job.warm_up();
        fault.set(adapter, false);
        job.warm_up();
        Node later(job.a->domain, {});
        exchange(later, later.insert(job.b->name()), *job.b, kMiB);
    });
}

TEST(FirstContact, GoesStraightToAPeerThatIsNamedAfterItsSecondPort) {
    Job job({.wiring = Wiring::separate_rails});
    const OnHost host({kFirstOfB, kSecondOfB});
    Node other({.source = Address::parse("198.51.100.2", 0)});
    const Span start = elapsed();
    exchange(*job.a, job.a->insert(other.name()), other, kMiB);
    EXPECT_LE(elapsed() - start, 100ms);
    pass(1min);
    EXPECT_TRUE(job.log.lines_with("is lost").empty()) << job.log.text();
}

TEST(FirstContact, LeavesByAnotherPortIfTheCallersOwnIsDead) {
    for_each_fault({kFirstOfA}, [](const PathFault& fault, int adapter) {
        Job job({.port_of_b = 7000});
        fault.set(adapter, false);
        job.warm_up();
        job.expect_no_error_entry();
    });
}

TEST(FirstContact, FindsThePeersOtherPortIfHostsNumberThemAlike) {
    for (const Wiring wiring : {Wiring::one_subnet, Wiring::separate_rails}) {
        for_each_fault({kFirstOfB}, [=](const PathFault& fault, int adapter) {
            Job job({.wiring = wiring});
            fault.set(adapter, false);
            job.warm_up();
            job.expect_no_error_entry();
        });
    }
}

TEST(FirstContact, FindsThePeersOtherPortThroughAConnectionToItsHost) {
    for_each_fault({kFirstOfB}, [](const PathFault& fault, int adapter) {
        Job job({.shapes = {{}, {}, {}, {.ipv4 = "192.0.2.99"}}});
        const auto neighbour = job.open(1);
        job.time_a_small_message();
        fault.set(adapter, false);
        exchange(*job.a, job.a->insert(neighbour->name()), *neighbour, kMiB);
    });
}

TEST(Return, ARailIsTakenBackAfterHours) {
    for_each_fault({kFirstOfA, kSecondOfB}, [](const PathFault& fault, int adapter) {
        Job job({.wiring = Wiring::separate_rails});
        job.warm_up();
        job.send_through([&] { fault.set(adapter, false); });
        pass(2h);
        fault.set(adapter, true);
        pass(kReturnLimit);
        job.warm_up();
        EXPECT_NEAR(job.share_of(adapter), 0.5, 0.1);
        job.expect_no_error_entry();
    });
}

// Gives how often the port carried data in the 800 ms for which it was up.
size_t flap(Job& job, int adapter, size_t times) {
    size_t used = 0;
    for (; times > 0; --times) {
        sim::set_port(adapter, false);
        pass(200ms);
        sim::set_port(adapter, true);
        pass(700ms);
        job.warm_up();
        used += job.share_of(adapter) > 0.1;
    }
    return used;
}

TEST(Return, AFlappingRailIsRested) {
    Job job;
    job.warm_up();
    EXPECT_LE(flap(job, kSecondOfA, 20), 6U);
    EXPECT_LE(job.log.lines_with("rail sim2 is lost").size(), 7U) << job.log.text();
    pass(5min + kReturnLimit);
    job.warm_up();
    EXPECT_NEAR(job.share_of(kSecondOfA), 0.5, 0.1);
}

TEST(Return, ARestEndsWhenNoOtherRailWorks) {
    Job job;
    job.warm_up();
    flap(job, kSecondOfA, 10);
    EXPECT_LE(job.send_through([] { sim::set_port(kFirstOfA, false); }), kSilentCut.limit);
    job.expect_no_error_entry();
}

TEST(RailReports, AreOneLineForAllPeersAndDomains) {
    for_each_fault({kFirstOfA}, [](const PathFault& fault, int adapter) {
        Job job;
        const auto second_domain = job.open(0);
        std::vector<std::unique_ptr<Node>> peers(8);
        for (auto& peer : peers) peer = job.open(1);
        const auto talk_to_all = [&] {
            for (Node* node : {job.a.get(), second_domain.get()}) {
                for (const auto& peer : peers) exchange(*node, node->insert(peer->name()), *peer, kMiB);
            }
        };
        talk_to_all();
        for (const bool working : {false, true}) {
            fault.set(adapter, working);
            talk_to_all();
            pass(1min);
            talk_to_all();
            EXPECT_EQ(job.log.lines_with("rail sim0 is lost").size(), 1U) << job.log.text();
            EXPECT_EQ(job.log.lines_with("rail sim0 is back").size(), size_t{working}) << job.log.text();
        }
    });
}

TEST(RailReports, OutlastThePeerThatShowedTheCut) {
    Job job;
    job.warm_up();
    sim::set_cable(kFirstOfA, false);
    job.warm_up();
    pass(1s);
    job.close_b();
    for (int turn = 0; turn < 3; ++turn) {
        pass(10s);
        EXPECT_EQ(job.a->statistic("rail0_up"), 0U);
        const auto peer = job.open(1);
        exchange(*job.a, job.a->insert(peer->name()), *peer, kMiB);
        pass(5s);
    }
    EXPECT_EQ(job.log.lines_with("rail sim0 is lost").size(), 1U);
}

TEST(RailReports, CountBytesResendsAndLosses) {
    Job job;
    job.warm_up();
    const auto of_a = [&](const char* name) { return job.a->statistic(name); };
    const uint64_t before[] = {of_a("rail0_bytes"), of_a("rail1_bytes")};
    job.stream(Traffic::writes);
    EXPECT_NEAR(double(of_a("rail0_bytes") - before[0]) / (kStreamLength * kMiB), 0.5, 0.1);
    EXPECT_NEAR(double(of_a("rail1_bytes") - before[1]) / (kStreamLength * kMiB), 0.5, 0.1);
    for (const char* name : {"resumes", "rail0_resends", "rail1_resends", "rail0_losses", "rail1_losses"})
        EXPECT_EQ(of_a(name), 0U) << name;

    job.send_through([] { sim::set_cable(kFirstOfA, false); });
    pass(kReturnLimit);
    EXPECT_GE(of_a("resumes"), 1U);
    EXPECT_GE(of_a("rail0_resends") + of_a("rail1_resends"), 1U);
    EXPECT_EQ(of_a("rail0_up"), 0U);
    EXPECT_EQ(of_a("rail1_up"), 1U);

    sim::set_cable(kFirstOfA, true);
    pass(kReturnLimit);
    EXPECT_EQ(of_a("rail0_up"), 1U);
    EXPECT_EQ(of_a("rail0_losses"), 1U);
    EXPECT_EQ(of_a("rail1_losses"), 0U);
}

} // namespace
} // namespace ibx::simulation
