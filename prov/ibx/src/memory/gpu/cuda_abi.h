#pragma once

#include <cstddef>
#include <cstdint>

// The part of the CUDA driver's binary interface that ibx uses, so that it builds with no toolkit. Where the
// build finds cuda.h, a test compares the two. Each function has the name of its exported symbol.
namespace ibx::cuda {

using Result = int;
using Device = int;
using Pointer = unsigned long long;
using Context = struct ContextObject*;
using Stream = struct StreamObject*;
using Event = struct EventObject*;

struct IpcHandle {
    char bytes[64];
};

constexpr Result kSuccess = 0;
constexpr Result kErrorNotReady = 600;
constexpr Result kErrorContextIsDestroyed = 709;

enum class PointerAttribute : int {
    context = 1,
    memory_type = 2,
    sync_memops = 6,
    buffer_id = 7,
    is_managed = 8,
    device_ordinal = 9,
    has_ipc_handle = 10,
    range_start = 11,
    range_size = 12,
};
constexpr unsigned kMemoryTypeDevice = 2;

enum class DeviceAttribute : int {
    rdma_supported = 116,
    rdma_flush_options = 117,
    rdma_writes_ordering = 118,
    dmabuf_supported = 124,
};
constexpr int kHostCanFlush = 1;
constexpr int kWritesOrderedForOwner = 100;

constexpr unsigned kContextMapsHost = 0x08;
constexpr unsigned kContextSyncMemops = 0x80;
constexpr int kCaptureRelaxed = 2;
constexpr unsigned kStreamNonBlocking = 1;
constexpr unsigned kEventWithoutTiming = 2;
constexpr unsigned kHostMemoryPortable = 1;
constexpr unsigned kIpcEnablePeerAccess = 1;
constexpr int kHandleTypeDmabuf = 1;
constexpr int kFlushCurrentContext = 0;

extern "C" {
Result cuInit(unsigned flags);
Result cuGetErrorString(Result error, const char** text);
Result cuDeviceGetCount(int* count);
Result cuDeviceGet(Device* device, int ordinal);
Result cuDeviceGetName(char* name, int room, Device device);
Result cuDeviceGetPCIBusId(char* address, int room, Device device);
Result cuDeviceGetAttribute(int* value, DeviceAttribute attribute, Device device);
Result cuDeviceCanAccessPeer(int* can, Device device, Device peer);
Result cuDevicePrimaryCtxRetain(Context* context, Device device);
Result cuCtxGetCurrent(Context* context);
Result cuCtxPushCurrent_v2(Context context);
Result cuCtxPopCurrent_v2(Context* context);
Result cuCtxGetId(Context context, unsigned long long* id);
Result cuCtxGetFlags(unsigned* flags);
Result cuCtxSetFlags(unsigned flags);
Result cuThreadExchangeStreamCaptureMode(int* mode);
Result cuPointerGetAttributes(unsigned count, PointerAttribute* attributes, void** values, Pointer pointer);
Result cuMemGetAddressRange_v2(Pointer* start, size_t* size, Pointer pointer);
Result cuMemAlloc_v2(Pointer* memory, size_t size);
Result cuMemFree_v2(Pointer memory);
Result cuMemHostAlloc(void** memory, size_t size, unsigned flags);
Result cuMemcpyAsync(Pointer to, Pointer from, size_t size, Stream stream);
Result cuStreamCreate(Stream* stream, unsigned flags);
Result cuStreamSynchronize(Stream stream);
Result cuEventCreate(Event* event, unsigned flags);
Result cuEventRecord(Event event, Stream stream);
Result cuEventQuery(Event event);
Result cuEventSynchronize(Event event);
Result cuIpcGetMemHandle(IpcHandle* handle, Pointer pointer);
Result cuIpcOpenMemHandle_v2(Pointer* pointer, IpcHandle handle, unsigned flags);
Result cuIpcCloseMemHandle(Pointer pointer);
Result cuMemGetHandleForAddressRange(void* handle, Pointer start, size_t size, int type,
                                     unsigned long long flags);
Result cuFlushGPUDirectRDMAWrites(int target, int scope);
}

} // namespace ibx::cuda
