#pragma once

#include <mutex>
#include <optional>
#include <vector>

#include "memory/gpu/cuda_abi.h"
#include "memory/gpu/properties.h"
#include "support/threads/cancellation.h"

// The CUDA driver as ibx loads it, and what ibx keeps in each of the application's contexts. Only this folder
// includes it.
namespace ibx::cuda {

constexpr char kDriverName[] = "libcuda.so.1";

// It is never unloaded. Throws Failure.
class Library {
public:
    Library();
    void* find(const char* symbol) const;
    [[noreturn]] void fail_call(const char* name, Result result) const;

private:
    void* handle_;
};

template <typename Function>
class Call;

// One function of the driver. Calling it throws a Failure with the driver's text, and attempt() does not.
template <typename... Arguments>
class Call<Result(Arguments...)> {
public:
    Call(const Library& library, const char* name)
        : library_(library),
          name_(name),
          function_(reinterpret_cast<Result (*)(Arguments...)>(library.find(name))) {}

    Result attempt(Arguments... arguments) const noexcept { return function_(arguments...); }
    void check(Result result) const {
        if (result != kSuccess) library_.fail_call(name_, result);
    }
    void operator()(Arguments... arguments) const { check(attempt(arguments...)); }

private:
    const Library& library_;
    const char* name_;
    Result (*function_)(Arguments...);
};

struct Driver {
    Library library;
    Call<decltype(cuInit)> init{library, "cuInit"};
    Call<decltype(cuDeviceGetCount)> count_devices{library, "cuDeviceGetCount"};
    Call<decltype(cuDeviceGet)> get_device{library, "cuDeviceGet"};
    Call<decltype(cuDeviceGetName)> get_name{library, "cuDeviceGetName"};
    Call<decltype(cuDeviceGetPCIBusId)> get_pci_address{library, "cuDeviceGetPCIBusId"};
    Call<decltype(cuDeviceGetAttribute)> get_attribute{library, "cuDeviceGetAttribute"};
    Call<decltype(cuDeviceCanAccessPeer)> can_access_peer{library, "cuDeviceCanAccessPeer"};
    Call<decltype(cuDevicePrimaryCtxRetain)> retain_primary{library, "cuDevicePrimaryCtxRetain"};
    Call<decltype(cuCtxGetCurrent)> get_context{library, "cuCtxGetCurrent"};
    Call<decltype(cuCtxPushCurrent_v2)> push_context{library, "cuCtxPushCurrent_v2"};
    Call<decltype(cuCtxPopCurrent_v2)> pop_context{library, "cuCtxPopCurrent_v2"};
    Call<decltype(cuCtxGetId)> get_context_id{library, "cuCtxGetId"};
    Call<decltype(cuCtxGetFlags)> get_context_flags{library, "cuCtxGetFlags"};
    Call<decltype(cuCtxSetFlags)> set_context_flags{library, "cuCtxSetFlags"};
    Call<decltype(cuThreadExchangeStreamCaptureMode)> exchange_capture_mode{
        library, "cuThreadExchangeStreamCaptureMode"};
    Call<decltype(cuPointerGetAttributes)> describe_pointer{library, "cuPointerGetAttributes"};
    Call<decltype(cuMemGetAddressRange_v2)> get_range{library, "cuMemGetAddressRange_v2"};
    Call<decltype(cuMemAlloc_v2)> allocate{library, "cuMemAlloc_v2"};
    Call<decltype(cuMemFree_v2)> free{library, "cuMemFree_v2"};
    Call<decltype(cuMemHostAlloc)> allocate_pinned{library, "cuMemHostAlloc"};
    Call<decltype(cuMemcpyAsync)> copy{library, "cuMemcpyAsync"};
    Call<decltype(cuStreamCreate)> create_stream{library, "cuStreamCreate"};
    Call<decltype(cuStreamSynchronize)> await_stream{library, "cuStreamSynchronize"};
    Call<decltype(cuEventCreate)> create_event{library, "cuEventCreate"};
    Call<decltype(cuEventRecord)> record_event{library, "cuEventRecord"};
    Call<decltype(cuEventQuery)> query_event{library, "cuEventQuery"};
    Call<decltype(cuEventSynchronize)> await_event{library, "cuEventSynchronize"};
    Call<decltype(cuIpcGetMemHandle)> get_ipc_handle{library, "cuIpcGetMemHandle"};
    Call<decltype(cuIpcOpenMemHandle_v2)> open_ipc_handle{library, "cuIpcOpenMemHandle_v2"};
    Call<decltype(cuIpcCloseMemHandle)> close_ipc_handle{library, "cuIpcCloseMemHandle"};
    Call<decltype(cuMemGetHandleForAddressRange)> export_range{library, "cuMemGetHandleForAddressRange"};
    Call<decltype(cuFlushGPUDirectRDMAWrites)> flush_rdma_writes{library, "cuFlushGPUDirectRDMAWrites"};
};

// What the first look at the driver has found.
struct Installation {
    Installation();

    std::optional<Driver> driver;
    std::vector<gpu::Properties> gpus;
    std::string absence; // why there are none
};
const Installation& installation();
inline const Driver& driver() { return *installation().driver; } // only if there are GPUs

inline Pointer pointer_to(const void* memory) { return reinterpret_cast<Pointer>(memory); }

// Without this, a call that queries, waits or allocates would fail while the application captures a graph on
// any thread, and would spoil the graph.
class OutsideCapture {
public:
    OutsideCapture() { driver().exchange_capture_mode.attempt(&mode_); }
    OutsideCapture(const OutsideCapture&) = delete;
    ~OutsideCapture() { driver().exchange_capture_mode.attempt(&mode_); }

private:
    Uncancellable uncancellable_;
    int mode_ = kCaptureRelaxed;
};

// Makes a context current for a while. The service thread has none, and the application's may be another.
class Current {
public:
    explicit Current(Context context) { driver().push_context(context); }
    Current(const Current&) = delete;
    ~Current() {
        Context popped = nullptr;
        driver().pop_context.attempt(&popped);
    }

private:
    OutsideCapture outside_capture_;
};

// The device's primary context, which is then kept for good. Throws Failure.
Context primary_context(int ordinal);
// Its own, or that one for memory that belongs to none. Throws Failure.
Context context_of(const gpu::Allocation& allocation);

// ibx's own streams, events and pinned memory in one context. They go when the application destroys that, and
// not before, since freeing any of them may wait for its kernels. Any thread may use them.
class Resources {
public:
    static constexpr size_t kPinnedBytes = 512 << 10;
    static constexpr size_t kPinnedBuffers = 16;

    // Throws Failure.
    static Resources& of(const gpu::Allocation& allocation);

    Event take_event(); // with the context current; throws Failure
    void give_back(Event event) noexcept;
    std::byte* take_pinned() noexcept; // null if all are in use
    void give_back(std::byte* pinned) noexcept;

    // Whether the application has not yet destroyed the context.
    bool is_alive() const noexcept;
    // Throws Failure if it has, since the pinned memory is then unmapped.
    void require_alive() const;
    // Waits for all that is in one of the streams. It needs no current context.
    Result await(Stream stream) const noexcept;

    const Context context;
    const unsigned long long id;
    // Neither waits for the default stream. There are only two, because streams share a few hardware queues.
    Stream awaited = nullptr; // for short copies that a thread waits for
    Stream polled = nullptr;  // for whole messages

    Resources(Context its_context, unsigned long long its_id);

private:
    std::mutex mutex_;
    std::vector<Event> events_;
    size_t events_made_ = 0;
    std::vector<std::byte*> pinned_;
};

} // namespace ibx::cuda
