// Compares ibx's own declarations of the CUDA driver's interface with the toolkit's, and with what the
// simulated driver exports. CMake finds the functions' names in the headers.
#include <dlfcn.h>
#include <gtest/gtest.h>

#include <type_traits>

// Both headers declare the same C functions, so ibx's get a prefix meanwhile.
#include "cuda_functions.h"

#if defined(IBX_CUDA_HEADER)
// Keeps out the macros that rename functions, so that each name is a symbol's.
#define __CUDA_API_VERSION_INTERNAL
#include IBX_CUDA_HEADER
#endif

namespace ibx::cuda {
namespace {

TEST(CudaAbi, TheSimulatedDriverExportsEveryFunction) {
    void* driver = dlopen(IBX_SIMULATED_DRIVER, RTLD_NOW);
    ASSERT_NE(driver, nullptr) << dlerror();
#define EXPECT_EXPORTED(name) EXPECT_NE(dlsym(driver, #name), nullptr) << #name;
    EACH_CUDA_FUNCTION(EXPECT_EXPORTED)
}

#if CUDA_VERSION >= 12010

// A type of the toolkit's, as ibx declares it.
template <typename T>
struct Declared : std::conditional<std::is_enum_v<T>, int, T> {};
template <typename T>
using Ours = typename Declared<T>::type;

template <typename T>
struct Declared<T*> : std::add_pointer<Ours<T>> {};
template <typename T>
struct Declared<const T> : std::add_const<Ours<T>> {};
template <typename... Parameters>
struct Declared<CUresult(Parameters...)> : std::type_identity<Result(Ours<Parameters>...)> {};

#define DECLARED_AS(theirs, ours) \
    template <>                   \
    struct Declared<theirs> : std::type_identity<ours> {}
DECLARED_AS(CUcontext, Context);
DECLARED_AS(CUstream, Stream);
DECLARED_AS(CUevent, Event);
DECLARED_AS(CUipcMemHandle, IpcHandle);
DECLARED_AS(CUpointer_attribute, PointerAttribute);
DECLARED_AS(CUdevice_attribute, DeviceAttribute);
DECLARED_AS(CUmemAllocationProp, PhysicalProperties);
DECLARED_AS(CUmemAccessDesc, Access);

TEST(CudaAbi, FunctionsHaveTheToolkitsSignatures) {
#define EXPECT_SAME_SIGNATURE(name) \
    EXPECT_TRUE((std::is_same_v<decltype(ibx_##name), Ours<decltype(::name)>>)) << #name;
    EACH_CUDA_FUNCTION(EXPECT_SAME_SIGNATURE)
}

TEST(CudaAbi, TypesHaveTheToolkitsLayouts) {
    for (const size_t size :
         {sizeof(CUresult), sizeof(CUpointer_attribute), sizeof(CUdevice_attribute),
          sizeof(CUmemRangeHandleType), sizeof(CUflushGPUDirectRDMAWritesTarget),
          sizeof(CUflushGPUDirectRDMAWritesScope), sizeof(CUmemAllocationGranularity_flags),
          sizeof(PointerAttribute), sizeof(DeviceAttribute)})
        EXPECT_EQ(size, sizeof(int));
    EXPECT_EQ(sizeof(IpcHandle), sizeof(CUipcMemHandle));
    EXPECT_EQ(alignof(IpcHandle), alignof(CUipcMemHandle));
    EXPECT_EQ(sizeof(PhysicalProperties), sizeof(CUmemAllocationProp));
    EXPECT_EQ(offsetof(PhysicalProperties, location.device), offsetof(CUmemAllocationProp, location.id));
    EXPECT_EQ(offsetof(PhysicalProperties, rdma_capable),
              offsetof(CUmemAllocationProp, allocFlags.gpuDirectRDMACapable));
    EXPECT_EQ(sizeof(Access), sizeof(CUmemAccessDesc));
    EXPECT_EQ(offsetof(Access, rights), offsetof(CUmemAccessDesc, flags));
}

#define EXPECT_VALUE(ours, theirs) EXPECT_EQ(static_cast<int>(ours), static_cast<int>(theirs))

TEST(CudaAbi, TheProvidersConstantsHaveTheToolkitsValues) {
    EXPECT_VALUE(kSuccess, CUDA_SUCCESS);
    EXPECT_VALUE(kErrorNotReady, CUDA_ERROR_NOT_READY);
    EXPECT_VALUE(PointerAttribute::context, CU_POINTER_ATTRIBUTE_CONTEXT);
    EXPECT_VALUE(PointerAttribute::memory_type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE);
    EXPECT_VALUE(PointerAttribute::sync_memops, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS);
    EXPECT_VALUE(PointerAttribute::buffer_id, CU_POINTER_ATTRIBUTE_BUFFER_ID);
    EXPECT_VALUE(PointerAttribute::is_managed, CU_POINTER_ATTRIBUTE_IS_MANAGED);
    EXPECT_VALUE(PointerAttribute::device_ordinal, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL);
    EXPECT_VALUE(PointerAttribute::has_ipc_handle, CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE);
    EXPECT_VALUE(PointerAttribute::range_start, CU_POINTER_ATTRIBUTE_RANGE_START_ADDR);
    EXPECT_VALUE(PointerAttribute::range_size, CU_POINTER_ATTRIBUTE_RANGE_SIZE);
    EXPECT_VALUE(kMemoryTypeDevice, CU_MEMORYTYPE_DEVICE);
    EXPECT_VALUE(DeviceAttribute::rdma_supported, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED);
    EXPECT_VALUE(DeviceAttribute::rdma_flush_options,
                 CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS);
    EXPECT_VALUE(DeviceAttribute::rdma_writes_ordering, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING);
    EXPECT_VALUE(DeviceAttribute::dmabuf_supported, CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED);
    EXPECT_VALUE(kHostCanFlush, CU_FLUSH_GPU_DIRECT_RDMA_WRITES_OPTION_HOST);
    EXPECT_VALUE(kWritesOrderedForOwner, CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER);
    EXPECT_VALUE(kErrorContextIsDestroyed, CUDA_ERROR_CONTEXT_IS_DESTROYED);
    EXPECT_VALUE(kContextMapsHost, CU_CTX_MAP_HOST);
    EXPECT_VALUE(kContextSyncMemops, CU_CTX_SYNC_MEMOPS);
    EXPECT_VALUE(kCaptureRelaxed, CU_STREAM_CAPTURE_MODE_RELAXED);
    EXPECT_VALUE(kStreamNonBlocking, CU_STREAM_NON_BLOCKING);
    EXPECT_VALUE(kEventWithoutTiming, CU_EVENT_DISABLE_TIMING);
    EXPECT_VALUE(kHostMemoryPortable, CU_MEMHOSTALLOC_PORTABLE);
    EXPECT_VALUE(kIpcEnablePeerAccess, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
    EXPECT_VALUE(kHandleTypeDmabuf, CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD);
    EXPECT_VALUE(kFlushCurrentContext, CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX);
}

TEST(CudaAbi, TheTestsConstantsHaveTheToolkitsValues) {
    EXPECT_VALUE(error::kInvalidValue, CUDA_ERROR_INVALID_VALUE);
    EXPECT_VALUE(error::kOutOfMemory, CUDA_ERROR_OUT_OF_MEMORY);
    EXPECT_VALUE(error::kNotInitialized, CUDA_ERROR_NOT_INITIALIZED);
    EXPECT_VALUE(error::kNoDevice, CUDA_ERROR_NO_DEVICE);
    EXPECT_VALUE(error::kInvalidDevice, CUDA_ERROR_INVALID_DEVICE);
    EXPECT_VALUE(error::kInvalidContext, CUDA_ERROR_INVALID_CONTEXT);
    EXPECT_VALUE(error::kMapFailed, CUDA_ERROR_MAP_FAILED);
    EXPECT_VALUE(error::kAlreadyMapped, CUDA_ERROR_ALREADY_MAPPED);
    EXPECT_VALUE(error::kPeerAccessUnsupported, CUDA_ERROR_PEER_ACCESS_UNSUPPORTED);
    EXPECT_VALUE(error::kInvalidHandle, CUDA_ERROR_INVALID_HANDLE);
    EXPECT_VALUE(error::kNotFound, CUDA_ERROR_NOT_FOUND);
    EXPECT_VALUE(error::kIllegalAddress, CUDA_ERROR_ILLEGAL_ADDRESS);
    EXPECT_VALUE(error::kLaunchFailed, CUDA_ERROR_LAUNCH_FAILED);
    EXPECT_VALUE(error::kNotSupported, CUDA_ERROR_NOT_SUPPORTED);
    EXPECT_VALUE(error::kCaptureUnsupported, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    EXPECT_VALUE(value::kMemoryTypeHost, CU_MEMORYTYPE_HOST);
    EXPECT_VALUE(value::kAttachGlobal, CU_MEM_ATTACH_GLOBAL);
    EXPECT_VALUE(value::kNoOrdinal, CU_DEVICE_INVALID);
    EXPECT_VALUE(value::kAllocationPinned, CU_MEM_ALLOCATION_TYPE_PINNED);
    EXPECT_VALUE(value::kLocationDevice, CU_MEM_LOCATION_TYPE_DEVICE);
    EXPECT_VALUE(value::kAccessReadWrite, CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
    EXPECT_VALUE(value::kFlushToOwner, CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_OWNER);
    EXPECT_VALUE(value::kFlushToAllDevices, CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_ALL_DEVICES);
}

#else

TEST(CudaAbi, MatchesTheToolkit) {
    GTEST_SKIP() << "the build found no cuda.h of CUDA 12.1 or later; set IBX_CUDA_HEADER";
}

#endif

} // namespace
} // namespace ibx::cuda
