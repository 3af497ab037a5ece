// GPU memory that is striped over two rails, one of which fails.

#include "simulation/rails_job.h"

namespace ibx::simulation {
namespace {

// The provider spins on its loopback queue pair, so here the adapters must also work during a call.
struct GpuJob : Job {
    GpuJob() {
        sim::on_point([polls = std::make_shared<unsigned>()](sim::Point point) {
            if (point != sim::Point::before_poll || ++*polls % 1024 != 0 || sim::settle()) return;
            sim::pass_time(std::min<Span>(sim::time_to_next_timer(), 10ms));
        });
        warm_up();
    }
};

struct GpuFailover : testing::Test {
    void SetUp() override { SKIP_WITHOUT_SIMULATED_GPU(); }

    // Strikes while a transfer is on its way through the adapter.
    static void strike_during(Job& job, Operation transfer, const PathFault& fault, int adapter) {
        const uint64_t before = sim::bytes_through(adapter);
        wait_until("data is on its way", [&] { return sim::bytes_through(adapter) > before + 256 * kKiB; });
        ASSERT_FALSE(job.a->has_finished(transfer));
        fault.set(adapter, false);
        job.a->finish(transfer);
    }

    const Setting buffers{"IBX_TEST_BUFFERS", "plain"};
};

TEST_F(GpuFailover, MessagesArriveInOrder) {
    for_each_fault({kFirstOfA, kSecondOfB}, [](const PathFault& fault, int adapter) {
        GpuJob job;
        job.send_through([&] { fault.set(adapter, false); });
        job.expect_no_error_entry();
        EXPECT_GT(job.b->statistic("gpu_rdma_bytes"), 0U);
    });
}

TEST_F(GpuFailover, ReadsAndWritesArriveWhole) {
    for (const bool writes : {false, true}) {
        for_each_fault({kFirstOfA, kSecondOfA}, [&](const PathFault& fault, int adapter) {
            GpuJob job;
            Payload source(8 * kMiB, 1), sink(8 * kMiB);
            const Region region = job.b->expose(writes ? sink : source);
            strike_during(job,
                          writes ? job.a->write(job.to_b, source, region.remote, FI_DELIVERY_COMPLETE)
                                 : job.a->read(job.to_b, sink, region.remote),
                          fault, adapter);
            check_pattern(writes ? flushed(sink) : sink, 1);
            EXPECT_GT(job.a->statistic("gpu_rdma_bytes"), 0U);
        });
    }
}

} // namespace
} // namespace ibx::simulation
