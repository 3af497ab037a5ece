// Starting, contexts, and the kinds of memory.
#include <sys/syscall.h>
#include <sys/uio.h>

#include "cuda/storage.h"
#include "cuda/test/fixture.h"

namespace ibx::cuda::model {
namespace {

TEST(SimCudaStart, NothingWorksBeforeInitOrWithNoDevice) {
    const Setting none("IBX_SIM_CUDA_DEVICES", "0");
    Child([](Pipe&) {
        int count = 0;
        EXPECT_EQ(cuDeviceGetCount(&count), error::kNotInitialized);
        EXPECT_EQ(cuInit(0), error::kNoDevice);
        EXPECT_EQ(cuDeviceGetCount(&count), error::kNotInitialized);
        const Setting optional("IBX_TEST_NEEDS_GPU", nullptr);
        EXPECT_NE(lack_of_gpus(1).find("no CUDA-capable device"), std::string::npos);
        const Setting needed("IBX_TEST_NEEDS_GPU", "1");
        EXPECT_ANY_THROW(lack_of_gpus(1));
    }).join();
}

TEST(SimCudaStart, AChildThatIsForkedAfterInitCannotUseTheDriver) {
    SKIP_WITHOUT_GPUS(2);
    const pid_t child = fork();
    int count = 0;
    if (child == 0) _exit(cuInit(0) + cuDeviceGetCount(&count));
    EXPECT_EQ(wait_for_exit(child), 2 * error::kNotInitialized);
}

TEST(SimCudaStart, DevicesDescribeThemselvesAsTheEnvironmentSays) {
    const Gpu gpu;
    const Setting ordered("IBX_SIM_CUDA_WRITES_ORDERED", "1");
    const Setting no_dmabuf("IBX_SIM_CUDA_DMABUF", "0");
    const Setting addresses("IBX_SIM_CUDA_PCI", "0000:01:00.0");
    control().reset();
    for (const auto& [which, expected] : {std::pair{DeviceAttribute::rdma_supported, 1},
                                          {DeviceAttribute::rdma_flush_options, kHostCanFlush},
                                          {DeviceAttribute::rdma_writes_ordering, kWritesOrderedForOwner},
                                          {DeviceAttribute::dmabuf_supported, 0}}) {
        int answer = -1;
        EXPECT_EQ(cuDeviceGetAttribute(&answer, which, 1), kSuccess);
        EXPECT_EQ(answer, expected);
    }
    char address[13];
    check_cuda(cuDeviceGetPCIBusId(address, sizeof address, 0));
    EXPECT_STREQ(address, "0000:01:00.0");
    check_cuda(cuDeviceGetPCIBusId(address, sizeof address, 1));
    EXPECT_STREQ(address, "0000:2B:00.0");
    EXPECT_EQ(cuDeviceGetPCIBusId(address, sizeof address, 2), error::kInvalidDevice);
}

TEST(SimCudaContexts, EachThreadHasItsOwnStack) {
    const Gpu gpu;
    const DeviceBuffer buffer(8);
    in_threads(2, [&](size_t) {
        EXPECT_EQ(gpu.copy(buffer, buffer), error::kInvalidContext);
        EXPECT_EQ(cuMemGetAddressRange_v2(nullptr, nullptr, buffer.pointer()), error::kInvalidContext);
        EXPECT_EQ(cuCtxPopCurrent_v2(nullptr), error::kInvalidContext);
        EXPECT_EQ(cuEventQuery(gpu.event), kSuccess);
        EXPECT_EQ(attribute<unsigned>(PointerAttribute::memory_type, buffer.pointer()), kMemoryTypeDevice);
        const OnDevice other(1);
        EXPECT_EQ(gpu.copy(buffer, buffer), error::kInvalidHandle);
        EXPECT_EQ(cuEventRecord(gpu.event, nullptr), error::kInvalidHandle);
    });
}

TEST(SimCudaContexts, OneThatIsDestroyedTakesItsObjectsAlongAndItsHandleComesBack) {
    const Gpu gpu;
    Context context = nullptr;
    unsigned long long first_id = 0;
    Pointer memory = 0;
    void* pinned = nullptr;
    Stream stream = nullptr;
    check_cuda(cuCtxCreate_v2(&context, 0, 0));
    check_cuda(cuCtxGetId(nullptr, &first_id));
    check_cuda(cuMemAlloc_v2(&memory, 8));
    check_cuda(cuMemHostAlloc(&pinned, 100, kHostMemoryPortable));
    check_cuda(cuStreamCreate(&stream, kStreamNonBlocking));
    EXPECT_EQ(control().live_objects().pinned_bytes, 100U);
    check_cuda(cuCtxDestroy_v2(context));

    unsigned long long id = 0;
    EXPECT_EQ(cuCtxGetId(context, &id), error::kContextIsDestroyed);
    EXPECT_EQ(attribute<unsigned>(PointerAttribute::memory_type, memory), 0U);
    EXPECT_EQ(control().live_objects().pinned_bytes, 0U);
    EXPECT_EQ(control().live_objects().streams, 1U);
    Context successor = nullptr;
    check_cuda(cuCtxCreate_v2(&successor, 0, 0));
    check_cuda(cuCtxGetId(successor, &id));
    EXPECT_EQ(successor, context);
    EXPECT_NE(id, first_id);
    EXPECT_EQ(cuStreamSynchronize(stream), error::kContextIsDestroyed);
    check_cuda(cuCtxDestroy_v2(successor));
}

TEST(SimCudaContexts, AResetPrimaryOneIsDeadUntilItIsRetained) {
    {
        const OnDevice scope(1);
        check_cuda(cuDevicePrimaryCtxReset_v2(1));
        EXPECT_EQ(cuCtxSynchronize(), error::kContextIsDestroyed);
    }
    EXPECT_TRUE(DeviceBuffer(8, MemoryKind::plain, 1).is_blank());
}

TEST(SimCudaMemory, OnlyManagedAndPinnedMemoryIsWithinTheCpusReach) {
    for (const MemoryKind kind : kMemoryKinds) {
        SCOPED_TRACE(name_of(kind));
        DeviceBuffer buffer(3 * kMiB, kind, 1);
        buffer.fill(1);
        buffer.check_pattern(1);
        if (kind == MemoryKind::managed || kind == MemoryKind::pinned_host) {
            check_pattern(buffer.span(), 1);
            continue;
        }
        uint8_t byte = 0;
        const iovec local{&byte, 1};
        const iovec remote{buffer.data(), 1};
        // A sanitizer's wrapper would look at the memory itself.
        EXPECT_EQ(syscall(SYS_process_vm_readv, getpid(), &local, 1, &remote, 1, 0), -1);
        EXPECT_EQ(errno, EFAULT);
        EXPECT_DEATH(byte = *static_cast<volatile uint8_t*>(buffer.data()), "");
    }
}

TEST(SimCudaMemory, APointersAttributesTellItsKind) {
    const Gpu gpu;
    for (const MemoryKind kind : kMemoryKinds) {
        SCOPED_TRACE(name_of(kind));
        const DeviceBuffer buffer(3 * kMiB, kind, 1);
        const Pointer last = buffer.pointer() + buffer.size() - 1;
        const bool vmm = kind == MemoryKind::vmm;
        EXPECT_EQ(attribute<unsigned>(PointerAttribute::memory_type, last),
                  kind == MemoryKind::pinned_host ? value::kMemoryTypeHost : kMemoryTypeDevice);
        EXPECT_EQ(attribute<int>(PointerAttribute::is_managed, last), kind == MemoryKind::managed);
        EXPECT_EQ(attribute<int>(PointerAttribute::has_ipc_handle, last), kind == MemoryKind::plain);
        EXPECT_EQ(attribute<int>(PointerAttribute::device_ordinal, last), 1);
        EXPECT_EQ(attribute<Context>(PointerAttribute::context, last) == nullptr,
                  vmm || kind == MemoryKind::pool);
        EXPECT_EQ(attribute<Pointer>(PointerAttribute::range_start, last), buffer.pointer());
        EXPECT_EQ(attribute<size_t>(PointerAttribute::range_size, last), (vmm ? 4 : 3) * kMiB);
        Pointer start = 0;
        check_cuda(cuMemGetAddressRange_v2(&start, nullptr, last));
        EXPECT_EQ(start, buffer.pointer() + (vmm ? 2 * kMiB : 0));
        const unsigned on = 1;
        EXPECT_EQ(cuPointerSetAttribute(&on, PointerAttribute::sync_memops, last),
                  vmm ? error::kNotSupported : kSuccess);
        IpcHandle handle{};
        EXPECT_EQ(cuIpcGetMemHandle(&handle, last),
                  kind == MemoryKind::plain ? kSuccess : error::kInvalidValue);
    }
    EXPECT_EQ(attribute<unsigned>(PointerAttribute::memory_type, pointer_to(&gpu)), 0U);
    EXPECT_EQ(cuMemGetAddressRange_v2(nullptr, nullptr, pointer_to(&gpu)), error::kNotFound);
}

TEST(SimCudaMemory, SmallAllocationsSharePagesAndAFreedAddressComesBackPoisoned) {
    const Gpu gpu;
    const DeviceBuffer neighbour(100);
    for (const size_t size : {size_t{100}, 3 * kMiB}) {
        std::optional<DeviceBuffer> first(size);
        const Pointer address = first->pointer();
        EXPECT_EQ(address - neighbour.pointer(), size == 100 ? 512 : 2 * kMiB);
        const auto id = attribute<unsigned long long>(PointerAttribute::buffer_id, address);
        first.reset();
        EXPECT_EQ(cuMemFree_v2(address), error::kInvalidValue);

        Pointer second = 0;
        uint8_t byte = 0;
        check_cuda(cuMemAlloc_v2(&second, size));
        EXPECT_EQ(second, address);
        EXPECT_NE(attribute<unsigned long long>(PointerAttribute::buffer_id, second), id);
        check_cuda(cuMemcpyDtoH_v2(&byte, second, 1));
        EXPECT_EQ(byte, kPoison);
        check_cuda(cuMemFreeAsync(second, nullptr));
    }
}

} // namespace
} // namespace ibx::cuda::model
