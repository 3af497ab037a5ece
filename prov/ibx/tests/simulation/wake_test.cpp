// A completion that lands at any point of poll, arm, poll, sleep wakes the sleeper. The service thread would
// find it a tick later, so "wakes" means that no virtual time passes.
#include "simulation/stage.h"

namespace ibx::simulation {
namespace {

constexpr int kTimeoutMs = 1000;

class Wake : public testing::Test {
protected:
    Wake() {
        pair.warm_up();
        pass(100ms);
    }

    // Holds a message back in the adapter, and lets it arrive at the first point that sleep() reaches, then
    // at the second, and so on, and last during the sleep itself.
    void try_each_point(const std::function<void()>& sleep) {
        bool passed_arm = false;
        for (size_t chosen = 0, reached = 1; chosen < reached + 1; ++chosen) {
            Bytes buffer = blank(8);
            pair.b.receive(buffer, chosen);
            sim::set_stepped(true);
            pair.a.inject(pair.to_b, pattern(8, chosen), chosen);
            reached = 0;
            sim::on_point([&](sim::Point point) {
                passed_arm |= point == sim::Point::after_arm && reached <= chosen;
                if (reached++ == chosen) sim::settle();
            });
            const Span start = elapsed();
            sleep();
            sim::on_point({});
            sim::set_stepped(false);
            ASSERT_EQ(elapsed(), start) << "the sleeper missed a completion at point " << chosen;
            check_pattern(buffer, chosen);
            quieten();
        }
        EXPECT_TRUE(passed_arm);
    }

    // Leaves no credit on its way and nothing readable, which would wake the sleeper by accident.
    void quieten() {
        do {
            for (Node* node : {&pair.b, &pair.a, &pair.b}) fi_cq_read(node->cq.get(), nullptr, 0);
        } while (run_pending());
        while (read_entry(pair.b.cq.get())) continue;
    }

    Stage stage;
    Pair pair{Options{}, Options{.wait = FI_WAIT_FD, .counted = FI_RECV}};
    fi_cq_tagged_entry entry{};
};

TEST_F(Wake, InABlockingRead) {
    try_each_point([&] { EXPECT_EQ(fi_cq_sread(pair.b.cq.get(), &entry, 1, nullptr, kTimeoutMs), 1); });
}

TEST_F(Wake, OnACounter) {
    uint64_t count = fi_cntr_read(pair.b.counter(FI_RECV));
    try_each_point([&] { EXPECT_EQ(fi_cntr_wait(pair.b.counter(FI_RECV), ++count, kTimeoutMs), 0); });
}

TEST_F(Wake, InTheApplicationsOwnLoop) {
    fid* queue = &pair.b.cq->fid;
    int fd = -1;
    check(fi_control(queue, FI_GETWAIT, &fd));
    try_each_point([&] {
        while (fi_cq_read(pair.b.cq.get(), &entry, 1) == -FI_EAGAIN) {
            if (fi_trywait(pair.b.domain->fabric.get(), &queue, 1) != 0) continue;
            ASSERT_TRUE(sleep_on(fd, 1s));
        }
    });
}

} // namespace
} // namespace ibx::simulation
