// Copies of a GPU that are slow, fail, or lose their peer or their context on the way.
#include "cases/gpu_api.h"

namespace ibx::test::gpu_api {
namespace {

using cuda::model::Failure;
using cuda::model::Hold;

using GpuInterruptions = NeedsSimulatedGpu;
using GpuInterruptionsOnShm = GpuInterruptions;
using GpuInterruptionsOnShmBetweenProcesses = GpuInterruptions;

uint64_t queued_gpu_copies() { return simulated_gpu()->live_objects().queued_copies; }

// No copy of the provider's ends while this lives. It must end before an endpoint that has one closes.
struct StuckGpu {
    StuckGpu() { simulated_gpu()->hold(Hold::non_blocking_streams); }
    StuckGpu(const StuckGpu&) = delete;
    ~StuckGpu() { simulated_gpu()->hold(Hold::nothing); }

    static void await_a_copy() {
        wait_until("the copy has started", [] { return queued_gpu_copies() > 0; });
    }
};

TEST_F(GpuInterruptionsOnShm, NeitherSideCompletesBeforeTheCopyEndsAndOtherTrafficFlows) {
    DeviceBuffer from(kLarge), to(kLarge);
    from.fill(1);
    Pair pair(kWithoutDescriptors);
    std::optional<StuckGpu> stuck(std::in_place);
    Operation received = pair.b.receive(to.span(), 1);
    Operation sent = pair.a.send(pair.to_b, from.span(), 1);
    StuckGpu::await_a_copy();
    exchange(pair.a, pair.to_b, pair.b, kSmall);
    expect_quiet(pair.a);
    expect_quiet(pair.b);
    stuck.reset();
    finish_both(pair, sent, received);
    to.check_pattern(1);
}

TEST_F(GpuInterruptionsOnShm, AReceiveFailsIfItsSenderTakesTheBufferBackDuringTheCopy) {
    const Setting timeout("FI_IBX_CLOSE_TIMEOUT", "20ms"), standby("FI_IBX_PROGRESS_INTERVAL", "600s");
    DeviceBuffer from(kLarge), to(kLarge);
    Pair pair(kWithoutDescriptors);
    Operation received = pair.b.receive(to.span(), 1);
    {
        const StuckGpu stuck;
        pair.a.send(pair.to_b, from.span(), 1);
        StuckGpu::await_a_copy();
        pair.a.endpoint.reset();
        from.fill(2);
    }
    EXPECT_EQ(pair.b.outcome(received).err, FI_ECONNRESET);
    EXPECT_EQ(queued_gpu_copies(), 0U);
}

TEST_F(GpuInterruptionsOnShmBetweenProcesses, APeerThatDiesDuringTheCopyLeavesNothingBehind) {
    const DeviceBuffer buffer(kLarge);
    Pair pair(kWithoutDescriptors);
    Partner victim(pair.a, kWithoutDescriptors, [](Node& own, fi_addr_t parent, Pipe& pipe) {
        DeviceBuffer message(kLarge);
        message.fill(1);
        own.send(parent, message.span(), 1);
        pipe.await();
    });
    Operation received = pair.a.receive(buffer.span(), 1);
    {
        const StuckGpu stuck;
        StuckGpu::await_a_copy();
        victim.kill();
    }
    const int error = pair.a.outcome(received).err;
    EXPECT_EQ(queued_gpu_copies(), 0U);
    EXPECT_TRUE(error == FI_ECONNRESET || (error == 0 && buffer.has_pattern(1))) << error;
    pair.warm_up();
    wait_until("the mapping is closed", [] { return simulated_gpu()->live_objects().ipc_mappings == 0; });
}

// Returns when a staged message is partly through, and the endpoints stand still.
std::pair<Operation, Operation> start_staging(Pair& pair, View from, Buffer to) {
    Operation received = pair.b.receive(to, 1);
    Operation sent = pair.a.send(pair.to_b, from, 1);
    wait_until("some has arrived", [&] { return pair.b.statistic("copied_bytes") > 300 * kKiB; });
    require(pair.b.statistic("copied_bytes") < to.size(), "not all has arrived");
    return {sent, received};
}

TEST_F(GpuInterruptions, ClosingEitherEndWaitsForTheCopiesOfAStagedMessage) {
    const Setting method("FI_IBX_RENDEZVOUS", "copy"), timeout("FI_IBX_CLOSE_TIMEOUT", "1ms");
    const Setting standby("FI_IBX_PROGRESS_INTERVAL", "600s");
    for (const bool sender_closes : {true, false}) {
        const DeviceBuffer on_gpu(16 * kMiB);
        Bytes on_host(on_gpu.size());
        Pair pair(kWithoutDescriptors);
        start_staging(pair, sender_closes ? on_gpu.span() : on_host, sender_closes ? on_host : on_gpu.span());
        ASSERT_GT(queued_gpu_copies(), 0U);
        (sender_closes ? pair.a : pair.b).endpoint.reset();
        EXPECT_EQ(queued_gpu_copies(), 0U);
    }
}

TEST_F(GpuInterruptions, AContextThatIsResetFailsItsStagedMessage) {
    Child([](Pipe&) {
        const Setting method("FI_IBX_RENDEZVOUS", "copy"), standby("FI_IBX_PROGRESS_INTERVAL", "600s");
        const DeviceBuffer from(16 * kMiB), to(16 * kMiB);
        Pair pair(kWithoutDescriptors);
        const auto [sent, received] = start_staging(pair, from.span(), to.span());
        check_cuda(CUDA_CALL(cuDevicePrimaryCtxReset_v2)(0));
        EXPECT_EQ(pair.a.outcome(sent).err, FI_EIO);
        const int error = pair.b.outcome(received).err; // the sender's, if no frame was left on the way
        EXPECT_TRUE(error == FI_EIO || error == FI_EREMOTEIO) << error;
        pair.warm_up();
    }).join();
}

enum class GpuCall { send, write, read };

// Gives the entries of one transfer from GPU memory to GPU memory.
std::vector<Completion> transfer_by(GpuCall call, Pair& pair, Buffer from, Buffer to) {
    if (call == GpuCall::send) {
        Operation received = pair.b.receive(to, 1);
        const Completion sent = pair.a.outcome(pair.a.send(pair.to_b, from, 1));
        // A short message that could not be read has never left.
        if (sent.err != 0) fi_cancel(&pair.b.ep()->fid, received);
        return {sent, pair.b.outcome(received)};
    }
    const Region region = pair.b.expose(call == GpuCall::write ? to : from);
    return {pair.a.outcome(call == GpuCall::write
                               ? pair.a.write(pair.to_b, from, region.remote, FI_DELIVERY_COMPLETE)
                               : pair.a.read(pair.to_b, to, region.remote))};
}

// Fails each copy of a transfer in turn.
void fail_each_copy(GpuCall call, size_t size, Failure failure) {
    Pair pair({.more_caps = FI_HMEM, .mr_mode = kApplicationKeys});
    DeviceBuffer from(size), to(size);
    transfer_by(call, pair, from.span(), to.span()); // the first also has the copy that tries an adapter out
    for (uint64_t nth = 1;; ++nth) {
        SCOPED_TRACE(testing::Message() << "call " << int(call) << ", " << size << " bytes, copy " << nth);
        from.fill(nth);
        simulated_gpu()->reset();
        simulated_gpu()->fail_copy(nth, failure);
        const LogCapture log;
        const std::vector<Completion> entries = transfer_by(call, pair, from.span(), to.span());
        EXPECT_EQ(queued_gpu_copies(), 0U);
        if (simulated_gpu()->counters().copies < nth) {
            for (const Completion& entry : entries) EXPECT_EQ(entry.err, 0);
            return check_pattern(flushed(to.span()), nth);
        }
        EXPECT_NE(entries.back().err, 0);
        EXPECT_FALSE(log.lines_with("CUDA error").empty());
    }
}

TEST_F(GpuInterruptions, ACopyThatFailsFailsItsOperationAndNoLaterOne) {
    for (const char* method : {"read", "copy"}) {
        const Setting rendezvous("FI_IBX_RENDEZVOUS", method);
        for (const GpuCall call : {GpuCall::send, GpuCall::write, GpuCall::read})
            for (const size_t size : {kSmall, 600 * kKiB})
                for (const Failure failure : {Failure::at_call, Failure::at_event})
                    fail_each_copy(call, size, failure);
    }
}

} // namespace
} // namespace ibx::test::gpu_api
