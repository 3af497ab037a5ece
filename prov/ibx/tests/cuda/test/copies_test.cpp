// When copies end, and how they fail.
#include <thread>

#include "cuda/test/fixture.h"

namespace ibx::cuda::model {
namespace {

class SimCudaCopies : public testing::Test {
protected:
    SimCudaCopies() { pinned_.fill(1); }

    Gpu gpu_;
    DeviceBuffer pinned_{100, MemoryKind::pinned_host};
    DeviceBuffer device_{100};
    DeviceBuffer other_{100};
};

TEST_F(SimCudaCopies, BothSidesAreTouchedOnlyAfterSeveralQueries) {
    check_cuda(gpu_.copy(device_, pinned_));
    check_cuda(cuEventRecord(gpu_.event, gpu_.stream));
    check_cuda(gpu_.copy(other_, device_));
    for (unsigned query = 1; query < control().settings().copy_queries; ++query)
        EXPECT_EQ(cuEventQuery(gpu_.event), kErrorNotReady);
    EXPECT_TRUE(device_.is_blank());
    fill(pinned_.span(), 2);
    EXPECT_EQ(cuEventQuery(gpu_.event), kSuccess);
    device_.check_pattern(2);
    EXPECT_TRUE(other_.is_blank()) << "it was queued behind the event";
    check_cuda(cuStreamSynchronize(gpu_.stream));
    other_.check_pattern(2);
    EXPECT_EQ(control().counters().copies, 2U);
    EXPECT_EQ(control().counters().device_to_device_copies, 1U);
}

TEST_F(SimCudaCopies, TimeMakesOneDueButOnlyItsOwnStreamEndsIt) {
    const Gpu second;
    change(&Settings::copy_microseconds, 30);
    check_cuda(gpu_.copy(device_, pinned_));
    check_cuda(cuEventRecord(gpu_.event, gpu_.stream));
    std::this_thread::sleep_for(1ms);
    check_cuda(second.copy(other_, device_));
    check_cuda(second.await());
    EXPECT_TRUE(other_.is_blank());
    EXPECT_EQ(cuEventQuery(gpu_.event), kSuccess);
    device_.check_pattern(1);
}

TEST_F(SimCudaCopies, PageableMemoryIsDoneWithWhenTheCallReturns) {
    Bytes pageable = pattern(100, 3);
    check_cuda(cuMemcpyAsync(device_.pointer(), pointer_to(pageable.data()), 100, gpu_.stream));
    fill(pageable, 4);
    EXPECT_TRUE(device_.is_blank());
    check_cuda(cuMemcpyAsync(pointer_to(pageable.data()), device_.pointer(), 100, gpu_.stream));
    check_pattern(pageable, 3);
}

TEST_F(SimCudaCopies, ASynchronousOneToADeviceEndsLateUntilSyncMemopsIsSet) {
    const auto seen_by_another_stream = [&] {
        check_cuda(gpu_.copy(pinned_, device_));
        check_cuda(gpu_.await());
        return pinned_.span();
    };
    check_cuda(cuMemcpyHtoD_v2(device_.pointer(), pattern(100, 3).data(), 100));
    EXPECT_TRUE(is_blank(seen_by_another_stream()));
    const unsigned on = 1;
    check_cuda(cuPointerSetAttribute(&on, PointerAttribute::sync_memops, device_.pointer()));
    check_pattern(seen_by_another_stream(), 3);
    check_cuda(cuMemcpyHtoD_v2(device_.pointer(), pattern(100, 4).data(), 100));
    check_pattern(seen_by_another_stream(), 4);
}

TEST_F(SimCudaCopies, OneOutsideItsAllocationIsRefused) {
    EXPECT_EQ(cuMemcpyAsync(device_.pointer() + 1, pinned_.pointer(), 100, gpu_.stream),
              error::kInvalidValue);
    EXPECT_EQ(cuMemcpyAsync(device_.pointer(), pinned_.pointer() + 1, 100, gpu_.stream),
              error::kInvalidValue);
    EXPECT_EQ(cuMemcpyAsync(device_.pointer(), other_.pointer(), ~size_t{0}, gpu_.stream),
              error::kInvalidValue);
    const Pointer freed = DeviceBuffer(100).pointer();
    EXPECT_EQ(cuMemcpyAsync(freed, pinned_.pointer(), 100, gpu_.stream), error::kInvalidValue);
}

TEST_F(SimCudaCopies, MemoryThatIsFreedUnderOneBreaksTheContext) {
    check_cuda(gpu_.copy(DeviceBuffer(100), pinned_));
    EXPECT_EQ(gpu_.await(), error::kIllegalAddress);
    EXPECT_EQ(gpu_.copy(device_, pinned_), error::kIllegalAddress);
    control().reset();
}

TEST_F(SimCudaCopies, TheChosenOneFailsAtTheCallAtTheEventOrForGood) {
    for (const Failure failure : {Failure::at_call, Failure::at_event, Failure::for_good}) {
        control().fail_copy(2, failure);
        check_cuda(gpu_.copy(other_, pinned_));
        check_cuda(gpu_.await());
        EXPECT_EQ(gpu_.copy(device_, pinned_), failure == Failure::at_call ? error::kLaunchFailed : kSuccess);
        EXPECT_EQ(gpu_.await(), failure == Failure::at_call ? kSuccess : error::kLaunchFailed);
        EXPECT_EQ(gpu_.await(), failure == Failure::for_good ? error::kLaunchFailed : kSuccess);
    }
    control().reset();
    EXPECT_TRUE(device_.is_blank());
    const char* text = nullptr;
    check_cuda(cuGetErrorString(error::kLaunchFailed, &text));
    EXPECT_STREQ(text, "unspecified launch failure");
}

TEST_F(SimCudaCopies, AnyCallCanBeMadeToFail) {
    control().fail_call(2, "cuEventQuery", error::kOutOfMemory);
    for (const Result expected : {kSuccess, error::kOutOfMemory, kSuccess})
        EXPECT_EQ(cuEventQuery(gpu_.event), expected);
}

TEST_F(SimCudaCopies, AHeldOneWaitsForAnotherThreadToLetGo) {
    control().hold(Hold::non_blocking_streams);
    check_cuda(gpu_.copy(device_, pinned_));
    check_cuda(cuEventRecord(gpu_.event, gpu_.stream));
    for (int query = 0; query < 100; ++query) ASSERT_EQ(cuEventQuery(gpu_.event), kErrorNotReady);
    in_threads(2, [&](size_t thread) {
        if (thread == 0) return check_cuda(cuEventSynchronize(gpu_.event));
        std::this_thread::sleep_for(5ms);
        EXPECT_TRUE(device_.is_blank());
        control().hold(Hold::nothing);
    });
    device_.check_pattern(1);
}

TEST_F(SimCudaCopies, AKernelHoldsUpBlockingStreamsAlone) {
    Stream blocking = nullptr;
    check_cuda(cuStreamCreate(&blocking, 0));
    control().hold(Hold::default_streams);
    check_cuda(cuMemcpyAsync(other_.pointer(), pinned_.pointer(), 100, blocking));
    for (int query = 0; query < 100; ++query) ASSERT_EQ(cuStreamQuery(blocking), kErrorNotReady);
    check_cuda(gpu_.copy(device_, pinned_));
    EXPECT_EQ(gpu_.await(), kSuccess);
    control().hold(Hold::nothing);
    other_.check_pattern(1);
    check_cuda(cuStreamDestroy_v2(blocking));
}

TEST_F(SimCudaCopies, ForbiddenCallsAreCountedButNotATestsOwn) {
    change(&Settings::forbid, true);
    DeviceBuffer(8).fill(1);
    EXPECT_TRUE(device_.is_blank());
    EXPECT_EQ(control().counters().forbidden_calls, 0U);
    check_cuda(gpu_.copy(device_, pinned_));
    check_cuda(cuEventRecord(gpu_.event, gpu_.stream));
    check_cuda(cuEventSynchronize(gpu_.event));
    check_cuda(cuStreamSynchronize(gpu_.stream));
    check_cuda(cuFlushGPUDirectRDMAWrites(kFlushCurrentContext, value::kFlushToOwner));
    EXPECT_EQ(control().counters().forbidden_calls, 5U);
    EXPECT_STREQ(control().forbidden_call(), "cuFlushGPUDirectRDMAWrites");
}

} // namespace
} // namespace ibx::cuda::model
