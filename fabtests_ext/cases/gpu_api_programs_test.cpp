// What ordinary CUDA programs do around their transfers.
#include "cases/gpu_api.h"

namespace ibx::test::gpu_api {
namespace {

using GpuPrograms = NeedsGpu;

// Such a copy may return before its bytes are on the GPU.
void send_after_blocking_copies(MemoryKind kind, size_t size) {
    Ends ends(kWithoutDescriptors);
    const DeviceBuffer buffer(size, kind);
    for (uint64_t seed = 1; seed <= 5; ++seed) {
        Bytes message = pattern(size, seed), arrived = blank(size);
        const OnDevice device;
        check_cuda(CUDA_CALL(cuMemcpyHtoD_v2)(buffer.pointer(), message.data(), size));
        move_message(ends, buffer, arrived);
        check_pattern(arrived, seed);
    }
}

TEST_F(GpuPrograms, ASendSeesTheBlockingCopyBeforeIt) {
    for (const MemoryKind kind : kMemoryKinds) {
        for (const size_t size : {kSmall, kLarge}) {
            SCOPED_TRACE(testing::Message() << name_of(kind) << " " << size);
            in_fresh_process({}, [=] { send_after_blocking_copies(kind, size); });
        }
    }
}

TEST_F(GpuPrograms, AContextKeepsTheFlagsThatTheProgramGaveIt) {
    in_fresh_process({}, [] {
        constexpr unsigned kYieldsWhileWaiting = 2;
        const OnDevice device;
        check_cuda(CUDA_CALL(cuCtxSetFlags)(kYieldsWhileWaiting));
        send_after_blocking_copies(MemoryKind::plain, kSmall);
        unsigned flags = 0;
        check_cuda(CUDA_CALL(cuCtxGetFlags)(&flags));
        EXPECT_TRUE(flags & kYieldsWhileWaiting);
    });
}

// As MPICH registers a dynamic window.
TEST_F(GpuPrograms, ARegionOfTheWholeAddressSpaceServesHostAndGpuMemory) {
    constexpr uint64_t kKey = 7;
    for (const int mr_mode : {0, int{FI_MR_HMEM}}) {
        Ends ends({.more_caps = FI_HMEM, .mr_mode = mr_mode});
        Owned<fid_mr> all;
        check(fi_mr_reg(ends.b.domain->domain.get(), nullptr, UINTPTR_MAX, kAllRights, 0, kKey, 0, out(all),
                        nullptr));
        for (const size_t size : kSizes) {
            const DeviceBuffer on_gpu(size);
            Bytes on_host = blank(size);
            for (const Buffer memory : {on_gpu.span(), Buffer(on_host)}) {
                const Remote there{reinterpret_cast<uintptr_t>(memory.data()), kKey};
                Bytes written = pattern(size, size), read = blank(size), sent = blank(size);
                move_by_write(ends, written, there);
                check_pattern(memory, size);
                ends.a.finish(start_read(ends.a, ends.to_b, read, there));
                check_pattern(read, size);

                Operation received = start_receive(ends.a, sent);
                ends.b.finish(start_send(ends.b, ends.to_a, {memory, fi_mr_desc(all.get())}));
                ends.a.finish(received);
                check_pattern(sent, size);
            }
        }
    }
}

using GpuGraphs = NeedsSimulatedGpu;

TEST_F(GpuGraphs, MessagesMoveWhileOneIsCaptured) {
    in_fresh_process({}, [] {
        Ends ends(kWithoutDescriptors);
        for (const MemoryKind kind : {MemoryKind::plain, MemoryKind::pool}) {
            for (const size_t size : kSizes) {
                DeviceBuffer from(size, kind), to(size, kind);
                from.fill(size);
                simulated_gpu()->configure({.capturing = true});
                move_message(ends, from, to);
                simulated_gpu()->configure({});
                to.check_pattern(size);
            }
        }
        int mode = 0;
        check_cuda(CUDA_CALL(cuThreadExchangeStreamCaptureMode)(&mode));
        EXPECT_EQ(mode, 0) << "the program's thread must get its own mode back";
    });
}

using GpuProgramsOnVerbs = NeedsGpuDirect;

// As NCCL's plug-in flushes a write that had no CQ data.
TEST_F(GpuProgramsOnVerbs, AReadOfItsOwnRegionFlushesEveryRail) {
    in_fresh_process({{"IBX_SIM_TWO_ADAPTERS", "1"}}, [] {
        Ends ends(kWithDescriptors, forbid_cuda);
        GpuWindow here(ends.a, 4 * kMiB), there(ends.b, 4 * kMiB);
        const fi_addr_t self = ends.b.insert(ends.b.name());
        Bytes word = blank(4);
        for (uint64_t seed = 1; seed <= 12; ++seed) {
            here.fill(seed);
            ends.a.finish(start_write(ends.a, ends.to_b, here.operand(), there.remote, FI_DELIVERY_COMPLETE));
            ends.b.finish(start_read(ends.b, self, word, there.remote));
            there.check_pattern(seed);
        }
        EXPECT_GT(ends.total("rail1_bytes"), 4 * kMiB);
    });
}

} // namespace
} // namespace ibx::test::gpu_api
