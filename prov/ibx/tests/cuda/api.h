// What a test or an application needs of the CUDA driver, beyond what the provider does. The names and
// signatures are the real driver's, so the same calls work on a GPU.
#pragma once

#include "memory/gpu/cuda_abi.h"

namespace ibx::cuda {

// Apart from the provider's constants, so that it can take up any of these names.
namespace error {
constexpr Result kInvalidValue = 1;
constexpr Result kOutOfMemory = 2;
constexpr Result kNotInitialized = 3;
constexpr Result kNoDevice = 100;
constexpr Result kInvalidDevice = 101;
constexpr Result kInvalidContext = 201;
constexpr Result kMapFailed = 205;
constexpr Result kAlreadyMapped = 208;
constexpr Result kPeerAccessUnsupported = 217;
constexpr Result kInvalidHandle = 400;
constexpr Result kNotFound = 500;
constexpr Result kIllegalAddress = 700;
constexpr Result kContextIsDestroyed = kErrorContextIsDestroyed;
constexpr Result kLaunchFailed = 719;
constexpr Result kNotSupported = 801;
constexpr Result kCaptureUnsupported = 900;
} // namespace error

namespace value {
constexpr unsigned kMemoryTypeHost = 1;
constexpr unsigned kAttachGlobal = 1;
constexpr int kNoOrdinal = -2;
constexpr int kAllocationPinned = 1;
constexpr int kLocationDevice = 1;
constexpr int kAccessReadWrite = 3;
constexpr int kFlushToOwner = 100;
constexpr int kFlushToAllDevices = 200;
} // namespace value

// Physical memory that the application maps by itself ("VMM").
using PhysicalHandle = unsigned long long;

struct Location {
    int type = value::kLocationDevice;
    Device device = 0;
};

struct PhysicalProperties {
    int type = value::kAllocationPinned;
    int handle_types = 0;
    Location location;
    void* for_windows = nullptr;
    unsigned char compression = 0;
    unsigned char rdma_capable = 0;
    unsigned char unused[6]{};
};

struct Access {
    Location location;
    int rights = value::kAccessReadWrite;
};

extern "C" {
Result cuDriverGetVersion(int* version);
Result cuDevicePrimaryCtxGetState(Device device, unsigned* flags, int* active);
Result cuDevicePrimaryCtxRelease_v2(Device device);
Result cuDevicePrimaryCtxReset_v2(Device device);
Result cuCtxCreate_v2(Context* context, unsigned flags, Device device);
Result cuCtxDestroy_v2(Context context);
Result cuCtxSetCurrent(Context context);
Result cuCtxGetDevice(Device* device);
Result cuCtxSynchronize();
Result cuPointerSetAttribute(const void* value, PointerAttribute attribute, Pointer pointer);
Result cuMemAllocManaged(Pointer* pointer, size_t size, unsigned flags);
Result cuMemAllocAsync(Pointer* pointer, size_t size, Stream stream);
Result cuMemFreeAsync(Pointer pointer, Stream stream);
Result cuMemFreeHost(void* memory);
Result cuMemGetAllocationGranularity(size_t* granularity, const PhysicalProperties* properties, int option);
Result cuMemCreate(PhysicalHandle* handle, size_t size, const PhysicalProperties* properties,
                   unsigned long long flags);
Result cuMemRelease(PhysicalHandle handle);
Result cuMemAddressReserve(Pointer* start, size_t size, size_t alignment, Pointer hint,
                           unsigned long long flags);
Result cuMemAddressFree(Pointer start, size_t size);
Result cuMemMap(Pointer start, size_t size, size_t offset, PhysicalHandle handle, unsigned long long flags);
Result cuMemUnmap(Pointer start, size_t size);
Result cuMemSetAccess(Pointer start, size_t size, const Access* accesses, size_t count);
Result cuMemcpy(Pointer to, Pointer from, size_t size);
Result cuMemcpyHtoD_v2(Pointer to, const void* from, size_t size);
Result cuMemcpyDtoH_v2(void* to, Pointer from, size_t size);
Result cuStreamQuery(Stream stream);
Result cuStreamDestroy_v2(Stream stream);
Result cuEventDestroy_v2(Event event);
}

} // namespace ibx::cuda
