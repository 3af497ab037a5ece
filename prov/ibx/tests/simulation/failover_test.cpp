// Traffic outlives a failed rail, also at first contact.
#include "simulation/rails_job.h"

namespace ibx::simulation {
namespace {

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
    const bool iwarp = on_iwarp();
    for (const bool reports_psn : {true, false}) {
        for_each_fault(kAllPorts, [=](const PathFault& fault, int adapter) {
            Job job({.reports_psn = reports_psn});
            job.warm_up();
            const int error = job.write_through([&] { fault.set(adapter, false); });
            const bool target_removed =
                fault.set == set_adapter && (adapter == kFirstOfB || adapter == kSecondOfB);
            const bool in_doubt = error == FI_ECONNABORTED;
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

TEST(Failover, KeepsThePeerTimeoutOnAnAdapterThatIgnoresItsOwn) {
    for (const char* buffers : {"auto", "strict"}) {
        const Setting mode("FI_IBX_RECEIVE_BUFFERS", buffers);
        Job job({.ports = {1, 1}, .quirks = {.ignores_ack_timeout = true}});
        job.warm_up();
        sim::set_cable(kFirstOfB, false);
        const Span start = elapsed();
        EXPECT_EQ(job.a->outcome(job.a->send(job.to_b, {}, 1, FI_DELIVERY_COMPLETE)).err, FI_ETIMEDOUT);
        EXPECT_GE(elapsed() - start, 30s) << buffers;
        EXPECT_LE(elapsed() - start, 40s) << buffers;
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
    if (on_iwarp()) GTEST_SKIP() << "iWARP gives no reasons";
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
    EXPECT_EQ(injected > 0, on_iwarp());
    job.time_a_small_message();
    EXPECT_FALSE(job.a->has_finished(received));
}

TEST(Failover, TheRestOfAWriteGoesByFramesIfItsMemoryCannotBePinnedTwice) {
    if (on_iwarp()) GTEST_SKIP() << "iWARP has no PSN";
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
    if (on_iwarp()) GTEST_SKIP() << "iWARP has no PSN";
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

// iWARP shows a refusal only as a broken connection. The larger size is striped.
TEST(Failover, ARefusedTransferGetsItsErrorAndFailsNoRead) {
    for (const size_t size : {size_t{8}, kMiB}) {
        Bytes local = pattern(size, 1), remote = pattern(size, 2);
        Job job;
        job.warm_up();
        const Region region = job.b->expose(remote);
        const Region for_reads = job.b->expose(remote, FI_REMOTE_READ);
        const Region for_writes = job.b->expose(remote, FI_REMOTE_WRITE);
        const auto closed = job.b->expose(remote).remote;
        const auto expect_refusal = [&](const std::function<Operation()>& post) {
            Bytes before = blank(size), after = blank(size);
            const Operation earlier = job.a->read(job.to_b, before, region.remote);
            const Operation refused = post();
            const Operation later = job.a->read(job.to_b, after, region.remote);
            EXPECT_EQ(job.a->outcome(refused).err, FI_EACCES) << size;
            job.a->finish(earlier);
            job.a->finish(later);
            check_pattern(before, 2);
            check_pattern(after, 2);
        };
        for (const auto target : {closed, for_reads.remote, region.remote + size})
            expect_refusal([&] { return job.a->write(job.to_b, local, target, FI_DELIVERY_COMPLETE); });
        for (const auto source : {closed, for_writes.remote, region.remote + 1})
            expect_refusal([&] { return job.a->read(job.to_b, local, source); });
        job.expect_no_error_entry();
    }
}

TEST(Failover, AFailedQueuePairIsNoRefusal) {
    Bytes local = blank(kMiB), remote = pattern(kMiB, 1);
    for (const bool at_target : {false, true}) {
        Job job({.ports = {1, 1}});
        job.warm_up();
        const Region region = job.b->expose(remote);
        const Operation read = job.a->read(job.to_b, local, region.remote);
        const Operation written = job.start_write(kMiB);
        sim::fail_queue_pair(queue_pair_of(at_target ? *job.b : *job.a));
        job.a->finish(read);
        check_pattern(local, 1);
        EXPECT_EQ(job.a->outcome(written).err, on_iwarp() ? FI_ECONNABORTED : 0);
    }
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

} // namespace
} // namespace ibx::simulation
