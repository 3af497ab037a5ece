// Errors of the CUDA driver, and GPUs that are busy.
#include "cases/gpu_api.h"

namespace ibx::test::gpu_api {
namespace {

using cuda::error::kLaunchFailed;
using cuda::model::Failure;
using cuda::model::Hold;

std::string drivers_text() {
    const char* text = nullptr;
    check_cuda(CUDA_CALL(cuGetErrorString)(kLaunchFailed, &text));
    return text;
}

// The entry's data is good only until the queue's next error is read.
void expect_drivers_error(Node& node, Operation operation) {
    const Completion entry = node.outcome(operation);
    EXPECT_EQ(entry.err, FI_EIO);
    const std::string text = fi_cq_strerror(node.cq.get(), entry.prov_errno, entry.err_data, nullptr, 0);
    EXPECT_NE(text.find(drivers_text()), std::string::npos) << text;
}

void expect_it_goes_on(Pair& pair, DeviceBuffer& buffer) {
    Bytes message = pattern(buffer.size(), 77), back = blank(buffer.size());
    Operation received = start_receive(pair.b, buffer, 77);
    finish_both(pair, start_send(pair.a, pair.to_b, message, 77), received);
    received = start_receive(pair.b, back, 77);
    finish_both(pair, start_send(pair.a, pair.to_b, buffer, 77), received);
    check_pattern(back, 77);
    EXPECT_EQ(pair.a.pending() + pair.b.pending(), 0U);
}

using GpuErrors = NeedsSimulatedGpu;

// No adapter reaches pooled memory, so the driver copies it on every link. The longest has several copies.
void with_each_failing_copy(const std::function<void(Pair&, DeviceBuffer&)>& fail_once) {
    const std::pair<size_t, uint64_t> copies[] = {
        {kSmall, 1}, {8 * kKiB, 1}, {kMiB, 1}, {kMiB, 2}, {kMiB, 4}};
    for (const fi_ep_type type : {FI_EP_RDM, FI_EP_MSG}) {
        Pair pair(Options{.type = type, .more_caps = FI_HMEM});
        for (const Failure failure : {Failure::at_call, Failure::at_event}) {
            for (const auto& [size, nth] : copies) {
                SCOPED_TRACE(testing::Message() << type << " " << int(failure) << " " << size << " " << nth);
                DeviceBuffer buffer(size, MemoryKind::pool);
                simulated_gpu()->fail_copy(nth, failure);
                fail_once(pair, buffer);
                expect_it_goes_on(pair, buffer);
            }
        }
    }
}

TEST_F(GpuErrors, AFailedCopyFailsTheSend) {
    with_each_failing_copy([](Pair& pair, DeviceBuffer& buffer) {
        Bytes sink = blank(buffer.size());
        Operation sent = start_send(pair.a, pair.to_b, buffer);
        // A short one never leaves. A longer one has been matched before its first copy.
        if (buffer.size() > 4 * kKiB) {
            EXPECT_EQ(pair.b.outcome(start_receive(pair.b, sink)).err, FI_EREMOTEIO);
        }
        expect_drivers_error(pair.a, sent);
    });
}

TEST_F(GpuErrors, AFailedCopyFailsTheReceive) {
    with_each_failing_copy([](Pair& pair, DeviceBuffer& buffer) {
        Bytes message = pattern(buffer.size(), 1);
        Operation sent = start_send(pair.a, pair.to_b, message);
        expect_drivers_error(pair.b, start_receive(pair.b, buffer));
        const int error = pair.a.outcome(sent).err;
        EXPECT_TRUE(error == 0 || error == FI_EREMOTEIO) << error;
    });
}

TEST_F(GpuErrors, AFailedCopyFailsRmaAtItsInitiator) {
    for (const bool writes : {true, false}) {
        with_each_failing_copy([&](Pair& pair, DeviceBuffer& buffer) {
            const Window window(pair.b, buffer.size());
            expect_drivers_error(pair.a, writes ? start_write(pair.a, pair.to_b, buffer, window.remote)
                                                : start_read(pair.a, pair.to_b, buffer, window.remote));
        });
    }
}

TEST_F(GpuErrors, AFailedCopyAtTheTargetIsLoggedThereAndFailsTheInitiator) {
    for (const bool writes : {true, false}) {
        with_each_failing_copy([&](Pair& pair, DeviceBuffer& buffer) {
            const LogCapture log;
            const Registered region = register_on_gpu(pair.b, buffer.span());
            Bytes local = pattern(buffer.size(), 1);
            Operation started = writes ? start_write(pair.a, pair.to_b, local, region.remote)
                                       : start_read(pair.a, pair.to_b, local, region.remote);
            EXPECT_EQ(pair.a.outcome(started).err, FI_EREMOTEIO);
            EXPECT_EQ(log.lines_with(drivers_text()).size(), 1U);
        });
    }
}

TEST_F(GpuErrors, AnInjectAndAnAtomicsOperandFailAtTheCall) {
    Pair pair(kWithoutDescriptors);
    pair.warm_up();
    DeviceBuffer buffer(8);
    const Window window(pair.b, 8);
    const LogCapture log;
    simulated_gpu()->fail_copy(1, Failure::at_event);
    EXPECT_EQ(fi_tinject(pair.a.ep(), buffer.data(), 8, pair.to_b, 1), -FI_EIO);
    simulated_gpu()->fail_copy(1, Failure::at_call);
    EXPECT_EQ(fi_atomic(pair.a.ep(), buffer.data(), 1, nullptr, pair.to_b, window.remote.address,
                        window.remote.key, FI_UINT64, FI_SUM, nullptr),
              -FI_EIO);
    EXPECT_EQ(log.lines_with(drivers_text()).size(), 2U);
    expect_it_goes_on(pair, buffer);
    EXPECT_TRUE(is_blank(window.bytes));
}

TEST_F(GpuErrors, ABrokenGpuLeavesTheHostAndOtherGpusInService) {
    Pair pair(kWithoutDescriptors);
    DeviceBuffer broken(kSmall), other(kLarge, MemoryKind::plain, 1);
    simulated_gpu()->fail_copy(1, Failure::for_good);
    for (int i = 0; i < 2; ++i) expect_drivers_error(pair.a, start_send(pair.a, pair.to_b, broken));
    expect_it_goes_on(pair, other);
    simulated_gpu()->reset();
}

using GpuErrorsOnShm = NeedsSimulatedGpu;

TEST_F(GpuErrorsOnShm, AFailedCopyBetweenGpusFailsBothSides) {
    Pair pair(kWithoutDescriptors);
    DeviceBuffer from(kLarge), to(kLarge);
    for (const Failure failure : {Failure::at_call, Failure::at_event}) {
        simulated_gpu()->fail_copy(1, failure);
        Operation sent = start_send(pair.a, pair.to_b, from);
        expect_drivers_error(pair.b, start_receive(pair.b, to));
        EXPECT_EQ(pair.a.outcome(sent).err, FI_EREMOTEIO);
        expect_it_goes_on(pair, to);
    }
    EXPECT_EQ(simulated_gpu()->counters().device_to_device_copies, 2U);
}

using GpuErrorsOnVerbs = NeedsGpuDirect;

// A write with CQ data has no operation at its target that could fail.
TEST_F(GpuErrorsOnVerbs, WhenTheDriverFailsToFlushTheAdapterDoes) {
    Ends ends(kWithDescriptors);
    GpuWindow here(ends.a, kLarge), there(ends.b, kLarge);
    const auto fail_next_flush = [&](uint64_t seed) {
        here.fill(seed);
        simulated_gpu()->fail_call(1, "cuFlushGPUDirectRDMAWrites", kLaunchFailed);
    };
    for (const uint64_t seed : {1, 2}) {
        fail_next_flush(seed);
        move_by_write(ends, here.operand(), there.remote);
        there.check_pattern(seed);
    }
    fail_next_flush(3);
    move_message(ends, here.operand(), there.operand());
    there.check_pattern(3);
    EXPECT_EQ(simulated_gpu()->counters().flushes, 0U);
}

using GpuKernels = NeedsSimulatedGpu;

// A receiver that had to wait for the kernel would hang, since the kernel ends only after the receives.
TEST_F(GpuKernels, OneThatWaitsForAMessageDoesNotHoldUpItsDelivery) {
    for (const MemoryKind kind : kMemoryKinds) {
        Ends ends(kWithoutDescriptors);
        for (const size_t size : kSizes) {
            SCOPED_TRACE(testing::Message() << name_of(kind) << " " << size);
            DeviceBuffer from(size, kind), sent(size, kind);
            GpuWindow written(ends.b, size, kind);
            from.fill(size);
            simulated_gpu()->hold(Hold::default_streams);
            move_message(ends, from, sent);
            move_by_write(ends, from, written.remote);
            simulated_gpu()->hold(Hold::nothing);
            sent.check_pattern(size);
            written.check_pattern(size);
        }
    }
}

// Making streams or pinned memory may wait for a kernel, so an application can have it done beforehand.
TEST_F(GpuKernels, AfterARegistrationNoTransferMakesAStreamOrPinsMemory) {
    in_fresh_process({}, [] {
        Ends ends(kWithoutDescriptors);
        EXPECT_EQ(simulated_gpu()->live_objects().streams, 0U);
        GpuWindow(ends.a, kSmall).region.mr.reset();
        const cuda::model::LiveObjects before = simulated_gpu()->live_objects();
        for (const MemoryKind kind : {MemoryKind::plain, MemoryKind::pool}) move_every_way(ends, kind);
        EXPECT_EQ(simulated_gpu()->live_objects().streams, before.streams);
        EXPECT_EQ(simulated_gpu()->live_objects().pinned_bytes, before.pinned_bytes);
    });
}

using GpuKernelsOnVerbs = NeedsGpuDirect;

TEST_F(GpuKernelsOnVerbs, WithCudaForbiddenEvenAGpuWhoseStreamsAreAllStuckGetsItsData) {
    Ends ends(kWithDescriptors, forbid_cuda);
    simulated_gpu()->hold(Hold::non_blocking_streams);
    move_every_way(ends);
    EXPECT_GT(ends.total("gpu_loopback_bytes"), 0U);
}

} // namespace
} // namespace ibx::test::gpu_api
