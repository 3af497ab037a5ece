// Two links of one Device read adapter events from one descriptor. Each test lets the wrong link read first.
#include <rdma/fi_errno.h>

#include "simulated.h"

namespace ibx::verbs_test {
namespace {

// The links of hosts a and b lie on one Device. Each has a connection to a link on another adapter.
struct SharedDevice : Network {
    SharedDevice() {
        b.link = a.device.open_link();
        b.device = a.device;
        a_qp = join(a, of_a, far_of_a);
        b_qp = join(b, of_b, far_of_b);
    }

    // Gives the number of the near queue pair.
    uint32_t join(const Host& host, End& near, End& far) {
        far.adopt(remote.link->connect(remote.address(), listener->address(), bytes_of("hello")));
        std::unique_ptr<Request> request;
        run_until([&] {
            remote.turn();
            request = listener->next();
            return request != nullptr;
        });
        near.adopt(host.link->accept(std::move(request), bytes_of("welcome")));
        run_until([&] {
            remote.turn();
            return near.up && far.up;
        });
        a.turn();
        b.turn();
        return accepting_queue_pair();
    }

    // Host a reads the event, and must wake host b for its copy.
    void deliver_through_a() const {
        a.turn();
        EXPECT_TRUE(is_readable(b.link->service_fd()));
        b.turn();
    }

    void expect_a_works() {
        ASSERT_FALSE(of_a.down);
        send(far_of_a, bytes_of("still here"));
        run_until([&] { return !of_a.frames.empty(); });
    }

    Host remote{Settings::from_environment(), port_of_adapter(1)};
    End of_a, of_b, far_of_a, far_of_b;
    uint32_t a_qp = 0;
    uint32_t b_qp = 0;
};

class TwoLinks : public Simulated {
protected:
    void SetUp() override { sim::reset({.adapters = 2}); }
};

TEST_F(TwoLinks, BothLearnThatThePortIsDown) {
    SharedDevice shared;
    sim::set_port(0, false);
    shared.deliver_through_a();
    // A link that knows of the outage names it in every fault.
    if (!shared.of_a.down) sim::fail_queue_pair(shared.a_qp);
    if (!shared.of_b.down) sim::fail_queue_pair(shared.b_qp);
    shared.run_until([&] { return shared.of_a.down && shared.of_b.down; });
    for (const End* end : {&shared.of_a, &shared.of_b}) {
        EXPECT_TRUE((*end)->fault.reason.ends_with("the adapter's port is down")) << (*end)->fault.reason;
    }
}

TEST_F(TwoLinks, AQueuePairFailureReachesItsOwner) {
    SharedDevice shared;
    sim::fail_queue_pair(shared.b_qp);
    shared.deliver_through_a();
    ASSERT_TRUE(shared.of_b.down);
    EXPECT_TRUE(shared.of_b->fault.reason.starts_with("the adapter reports")) << shared.of_b->fault.reason;
    shared.expect_a_works();
}

TEST_F(TwoLinks, ACompletionQueueFailureSparesTheOtherLink) {
    SharedDevice shared;
    sim::fail_completion_queue_of(shared.b_qp);
    shared.deliver_through_a();
    ASSERT_TRUE(shared.of_b.down);
    EXPECT_EQ(shared.of_b->fault.code, FI_ENODEV);
    EXPECT_TRUE(shared.of_b->fault.reason.ends_with("its completion queue failed"))
        << shared.of_b->fault.reason;
    shared.expect_a_works();
}

} // namespace
} // namespace ibx::verbs_test
