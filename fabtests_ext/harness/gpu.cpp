#include "harness/gpu.h"

#include "harness/environment.h"

#include <dlfcn.h>

#include <atomic>
#include <map>
#include <mutex>

namespace ibx::test {
namespace {

void* cuda_driver() {
    static void* const library = dlopen("libcuda.so.1", RTLD_NOW);
    return library;
}

std::string cuda_error_text(cuda::Result result) {
    const char* text = nullptr;
    CUDA_CALL(cuGetErrorString)(result, &text);
    return "CUDA error " + std::to_string(result) + " (" + (text != nullptr ? text : "unknown") + ")";
}

std::string why_too_few_gpus(int wanted) {
    if (cuda_driver() == nullptr)
        return "there is no libcuda.so.1; LD_LIBRARY_PATH=BUILD_FOLDER/cuda selects the simulated one";
    int count = 0;
    cuda::Result result = CUDA_CALL(cuInit)(0);
    if (result == cuda::kSuccess) result = CUDA_CALL(cuDeviceGetCount)(&count);
    if (result != cuda::kSuccess) return "there is no usable GPU: " + cuda_error_text(result);
    if (count < wanted)
        return "this needs " + std::to_string(wanted) + " GPUs, and there are " + std::to_string(count);
    return "";
}

// Retained for good, as the CUDA runtime does, and again after a reset.
cuda::Context primary_context(int ordinal) {
    static std::mutex guard;
    static std::map<int, cuda::Context> retained;
    const std::lock_guard lock(guard);
    cuda::Context& context = retained[ordinal];
    unsigned long long id = 0;
    if (context != nullptr && CUDA_CALL(cuCtxGetId)(context, &id) == cuda::kSuccess) return context;
    cuda::Device device = 0;
    check_cuda(CUDA_CALL(cuInit)(0));
    check_cuda(CUDA_CALL(cuDeviceGet)(&device, ordinal));
    check_cuda(CUDA_CALL(cuDevicePrimaryCtxRetain)(&context, device));
    return context;
}

void copy_and_wait(const void* to, const void* from, size_t size) {
    check_cuda(CUDA_CALL(cuMemcpy)(reinterpret_cast<cuda::Pointer>(to), reinterpret_cast<cuda::Pointer>(from),
                                   size));
    check_cuda(CUDA_CALL(cuStreamSynchronize)(nullptr));
}

struct LiveBuffers {
    std::mutex guard;
    std::map<const uint8_t*, DeviceBuffer*> by_start;
    std::atomic<uint64_t> made = 0;
} live_buffers;

} // namespace

std::string lack_of_gpus(int wanted) {
    std::string why = why_too_few_gpus(wanted);
    if (!why.empty() && variable("IBX_TEST_NEEDS_GPU") == "1") fail(why);
    return why;
}

cuda::model::Control* simulated_gpu() {
    void* entry = cuda_driver() != nullptr ? dlsym(cuda_driver(), "ibx_sim_cuda_control") : nullptr;
    return entry != nullptr ? reinterpret_cast<decltype(&cuda::model::ibx_sim_cuda_control)>(entry)()
                            : nullptr;
}

void* cuda_symbol(const char* name) {
    void* symbol = cuda_driver() != nullptr ? dlsym(cuda_driver(), name) : nullptr;
    if (symbol == nullptr) fail(std::string("no CUDA driver has ") + name);
    return symbol;
}

void check_cuda(cuda::Result result, Where where) {
    if (result != cuda::kSuccess) fail(cuda_error_text(result), where);
}

OnDevice::OnDevice(int device) { check_cuda(CUDA_CALL(cuCtxPushCurrent_v2)(primary_context(device))); }

OnDevice::~OnDevice() {
    cuda::Context popped = nullptr;
    CUDA_CALL(cuCtxPopCurrent_v2)(&popped);
}

void synchronize_gpu(int device) {
    const OnDevice scope(device);
    check_cuda(CUDA_CALL(cuCtxSynchronize)());
}

View flushed(View bytes) {
    const DeviceBuffer* holder = DeviceBuffer::holding(bytes);
    if (holder == nullptr || on_shm()) return bytes;
    const OnDevice scope(holder->device());
    check_cuda(
        CUDA_CALL(cuFlushGPUDirectRDMAWrites)(cuda::kFlushCurrentContext, cuda::kWritesOrderedForOwner));
    return bytes;
}

const char* name_of(MemoryKind kind) {
    constexpr const char* kNames[] = {"plain", "managed", "pool", "vmm", "pinned_host"};
    return kNames[static_cast<int>(kind)];
}

DeviceBuffer::DeviceBuffer(size_t size, MemoryKind kind, int device)
    : size_(size), kind_(kind), device_(device) {
    allocate(std::max<size_t>(size, 1));
    upload(blank(size));
    const std::lock_guard lock(live_buffers.guard);
    live_buffers.by_start[data()] = this;
    serial_ = ++live_buffers.made;
}

DeviceBuffer* DeviceBuffer::holding(View bytes) {
    if (bytes.empty() || live_buffers.made == 0) return nullptr;
    const std::lock_guard lock(live_buffers.guard);
    const auto after = live_buffers.by_start.upper_bound(bytes.data());
    if (after == live_buffers.by_start.begin()) return nullptr;
    DeviceBuffer* buffer = std::prev(after)->second;
    return bytes.data() < buffer->data() + buffer->size() ? buffer : nullptr;
}

void DeviceBuffer::allocate(size_t size) {
    const OnDevice scope(device_);
    void* pinned = nullptr;
    switch (kind_) {
        case MemoryKind::plain:
            return check_cuda(CUDA_CALL(cuMemAlloc_v2)(&start_, size));
        case MemoryKind::managed:
            return check_cuda(CUDA_CALL(cuMemAllocManaged)(&start_, size, cuda::value::kAttachGlobal));
        case MemoryKind::pool:
            return check_cuda(CUDA_CALL(cuMemAllocAsync)(&start_, size, nullptr));
        case MemoryKind::vmm:
            return reserve_and_map(size);
        case MemoryKind::pinned_host:
            check_cuda(CUDA_CALL(cuMemHostAlloc)(&pinned, size, cuda::kHostMemoryPortable));
            start_ = reinterpret_cast<cuda::Pointer>(pinned);
    }
}

void DeviceBuffer::reserve_and_map(size_t size) {
    int rdma = 0;
    check_cuda(CUDA_CALL(cuDeviceGetAttribute)(&rdma, cuda::DeviceAttribute::rdma_supported, device_));
    const cuda::PhysicalProperties properties{.location = {.device = device_}, .rdma_capable = rdma != 0};
    size_t unit = 0;
    check_cuda(CUDA_CALL(cuMemGetAllocationGranularity)(&unit, &properties, 0));
    const size_t whole = (size + unit - 1) / unit * unit;
    check_cuda(CUDA_CALL(cuMemAddressReserve)(&start_, whole, 0, 0, 0));
    mapping_sizes_ = {unit};
    if (whole > unit) mapping_sizes_.push_back(whole - unit);
    cuda::Pointer next = start_;
    for (const size_t part : mapping_sizes_) {
        cuda::PhysicalHandle physical = 0;
        check_cuda(CUDA_CALL(cuMemCreate)(&physical, part, &properties, 0));
        check_cuda(CUDA_CALL(cuMemMap)(next, part, 0, physical, 0));
        check_cuda(CUDA_CALL(cuMemRelease)(physical));
        next += part;
    }
    const cuda::Access access{properties.location};
    check_cuda(CUDA_CALL(cuMemSetAccess)(start_, whole, &access, 1));
}

// Errors are ignored, since a test may have broken or reset the context on purpose.
DeviceBuffer::~DeviceBuffer() {
    {
        const std::lock_guard lock(live_buffers.guard);
        live_buffers.by_start.erase(data());
    }
    const OnDevice scope(device_);
    if (kind_ == MemoryKind::pinned_host) {
        CUDA_CALL(cuMemFreeHost)(data());
    } else if (kind_ == MemoryKind::vmm) {
        size_t whole = 0;
        for (const size_t part : mapping_sizes_) {
            CUDA_CALL(cuMemUnmap)(start_ + whole, part);
            whole += part;
        }
        CUDA_CALL(cuMemAddressFree)(start_, whole);
    } else {
        CUDA_CALL(cuMemFree_v2)(start_);
    }
}

void DeviceBuffer::upload(View bytes, size_t offset) {
    require(offset + bytes.size() <= size_, "an upload fits its buffer");
    const OnDevice scope(device_);
    copy_and_wait(data() + offset, bytes.data(), bytes.size());
}

Bytes DeviceBuffer::download(size_t offset, size_t size) const {
    require(offset + size <= size_, "a download lies within its buffer");
    const OnDevice scope(device_);
    Bytes bytes(size);
    copy_and_wait(bytes.data(), data() + offset, size);
    return bytes;
}

} // namespace ibx::test
