// Connections that start and end in an order that only a single thread can force.
#include "simulation/stage.h"

namespace ibx::simulation {
namespace {

// Both ask to part. A has no credit left to agree with, and by the time that it has, it wants to stay.
TEST(Connections, AnAgreementThatWasNeverSentHoldsNothingBack) {
    for (uint64_t injects = 0; injects < 3; ++injects) {
        Stage stage;
        stage.set("FI_IBX_CREDITS", "2");
        Pair pair;
        pair.warm_up();
        pass(100ms);
        const auto poll = [](Node& node) { fi_cq_read(node.cq.get(), nullptr, 0); };

        for (uint64_t tag = 0; tag < injects; ++tag) pair.a.inject(pair.to_b, {}, tag);
        check(fi_av_remove(pair.a.av.get(), &pair.to_b, 1, 0));
        check(fi_av_remove(pair.b.av.get(), &pair.to_a, 1, 0));
        pair.to_b = pair.a.insert(pair.b.name());
        poll(pair.a);
        poll(pair.b);
        poll(pair.a);
        ASSERT_NO_THROW(exchange(pair.a, pair.to_b, pair.b, 8)) << "after " << injects << " injects";
    }
}

TEST(Connections, AShortCutAtAnyStepOfAPartingCostsOnlyTime) {
    for (int steps = 0; steps < 12; ++steps) {
        SCOPED_TRACE(steps);
        Stage stage({.adapters = 2});
        stage.set("FI_IBX_CONNECT_TIMEOUT", "1min"); // a parting that is over leaves a new call to the cut
        Node a(on_adapter(0)), b(on_adapter(1));
        fi_addr_t to_b = a.insert(b.name());
        const fi_addr_t to_a = b.insert(a.name());
        exchange(a, to_b, b, 8);
        pass(100ms);

        check(fi_av_remove(a.av.get(), &to_b, 1, 0));
        b.inject(to_a, {}, 1);
        for (int step = 0; step < steps; ++step) fi_cq_read((step % 2 ? a : b).cq.get(), nullptr, 0);
        sim::set_cable(1, false);
        pass(10ms);
        const Operation sent = b.send(to_a, {}, 2);
        pass(kPeerTimeout * 2 / 3);
        sim::set_cable(1, true);
        b.finish(sent);
        for (const uint64_t tag : {1, 2}) a.finish(a.receive({}, tag));
        pass(kPeerTimeout);
        EXPECT_EQ(a.pending() + b.pending(), 0U);
    }
}

TEST(Connections, AnAgreementToPartLeavesNoDoubtAboutEarlierMessages) {
    const Stage stage({.adapters = 2, .stepped = true});
    const LogCapture log;
    std::optional<Node> a(on_adapter(0));
    Node b(on_adapter(1));
    fi_addr_t to_b = a->insert(b.name());
    exchange(*a, to_b, b, 8);
    check(fi_av_remove(a->av.get(), &to_b, 1, 0));
    for (int step = 0; a->dump().find("leaving") == std::string::npos; ++step) {
        ASSERT_LT(step, 1000);
        sim::step();
        for (Node* node : {&b, &*a}) fi_cq_read(node->cq.get(), nullptr, 0);
    }
    sim::set_cable(1, false);
    a.reset();
    EXPECT_EQ(log.lines_with("may not have reached").size(), 0U) << log.text();
}

// The unexpected message keeps A's record of B alive after the removal.
TEST(Connections, ARemovedPeerThatAwaitsAMessageDialsAgainOnlyOnce) {
    const Stage stage;
    Pair pair;
    pair.b.inject(pair.to_a, {}, 1);
    pair.a.await_arrival(1);
    const Operation directed = pair.b.receive({}, 2, 0, pair.to_a);
    check(fi_av_remove(pair.a.av.get(), &pair.to_b, 1, 0));
    pass(10s);
    EXPECT_EQ(pair.b.statistic("connections"), 2U);
    pair.a.inject(pair.a.insert(pair.b.name()), {}, 2);
    pair.b.finish(directed);
}

TEST(Connections, AServerThatRunsAndDoesNotAcceptGetsFewPings) {
    const Stage stage;
    const Listener listener;
    const Address name = listener.name();
    const Node client({.type = FI_EP_MSG});
    sim::fail_call(11, "rdma_connect"); // the request, a probe of the path, and eight pings at most
    check(fi_connect(client.ep(), &name.storage, nullptr, 0));
    EXPECT_EQ(next_event(client.eq.get()).error, FI_ETIMEDOUT);
    EXPECT_LT(elapsed(), kConnectTimeout * 5 / 4);
    EXPECT_EQ(sim::failed_call(), "");
}

TEST(Connections, ClosingAnEndpointSparesALaterRequestThatHasItsHandle) {
    const Stage stage;
    Listener listener;
    const Address name = listener.name();
    const auto domain = std::make_shared<Domain>(first_info(hints_for(listener.options).get()));
    std::map<fid*, std::unique_ptr<Node>> rejected;
    while (rejected.size() < 100) {
        const Node client(domain, listener.options);
        check(fi_connect(client.ep(), &name.storage, nullptr, 0));
        const Event request = expect_event(listener.eq.get(), FI_CONNREQ);
        if (rejected.erase(request.info->handle) > 0) {
            const auto server = listener.endpoint_for(request);
            check(fi_accept(server->ep(), nullptr, 0));
            expect_event(client.eq.get(), FI_CONNECTED);
            return;
        }
        rejected[request.info->handle] = listener.endpoint_for(request);
        check(fi_reject(listener.pep.get(), request.info->handle, nullptr, 0));
    }
#ifdef __SANITIZE_ADDRESS__
    GTEST_SKIP() << "AddressSanitizer holds freed memory back";
#else
    FAIL() << "the allocator never reused a handle";
#endif
}

} // namespace
} // namespace ibx::simulation
