#include "memory/gpu/cuda.h"

#include <dlfcn.h>

#include <map>

#include "support/failure.h"
#include "support/threads/fork.h"

namespace ibx::cuda {
namespace {

gpu::Properties describe_gpu(const Driver& cuda, int ordinal) {
    Device device = 0;
    cuda.get_device(&device, ordinal);
    char name[128]{}, pci_address[32]{};
    cuda.get_name(name, sizeof name - 1, device);
    cuda.get_pci_address(pci_address, sizeof pci_address - 1, device);
    const auto attribute = [&](DeviceAttribute which) {
        int value = 0;
        cuda.get_attribute.attempt(&value, which, device);
        return value;
    };
    return {.name = name,
            .pci_address = pci_address,
            .has_rdma = attribute(DeviceAttribute::rdma_supported) != 0,
            .has_dmabuf = attribute(DeviceAttribute::dmabuf_supported) != 0,
            .needs_flush = attribute(DeviceAttribute::rdma_writes_ordering) < kWritesOrderedForOwner,
            .driver_can_flush = (attribute(DeviceAttribute::rdma_flush_options) & kHostCanFlush) != 0};
}

struct Contexts {
    std::recursive_mutex mutex;
    std::map<int, Context> primaries;
    std::map<unsigned long long, Resources> by_id; // a context's address may be used again, but not its id
};

} // namespace

Library::Library() : handle_(dlopen(kDriverName, RTLD_NOW)) {
    if (!handle_) fail(FI_ENODEV, "the CUDA driver is not installed: ", dlerror());
}

void* Library::find(const char* symbol) const {
    void* address = dlsym(handle_, symbol);
    if (!address) fail(FI_ENODEV, "the CUDA driver lacks ", symbol, "; install one for CUDA 12.1 or later");
    return address;
}

void Library::fail_call(const char* name, Result result) const {
    const char* text = nullptr;
    reinterpret_cast<decltype(&cuGetErrorString)>(find("cuGetErrorString"))(result, &text);
    fail(FI_EIO, name, ": ", text ? text : "unknown error", " (CUDA error ", result, ")");
}

Installation::Installation() {
    const Uncancellable uncancellable;
    try {
        const Driver& cuda = driver.emplace();
        cuda.init(0);
        int count = 0;
        cuda.count_devices(&count);
        for (int ordinal = 0; ordinal < count; ++ordinal) gpus.push_back(describe_gpu(cuda, ordinal));
        if (gpus.empty()) absence = "the CUDA driver finds no GPU";
    } catch (const Failure& failure) {
        gpus.clear();
        absence = failure.what();
    }
}

const Installation& installation() { return per_process<Installation>(); }

Context primary_context(int ordinal) {
    const Uncancellable uncancellable;
    Contexts& contexts = per_process<Contexts>();
    const std::lock_guard lock(contexts.mutex);
    Context& primary = contexts.primaries[ordinal];
    if (primary) return primary;
    Device device = 0;
    driver().get_device(&device, ordinal);
    driver().retain_primary(&primary, device);
    return primary;
}

Context context_of(const gpu::Allocation& allocation) {
    return allocation.context ? static_cast<Context>(allocation.context) : primary_context(allocation.gpu);
}

Resources& Resources::of(const gpu::Allocation& allocation) {
    const Context context = context_of(allocation);
    unsigned long long id = 0;
    driver().get_context_id(context, &id);
    Contexts& contexts = per_process<Contexts>();
    const std::lock_guard lock(contexts.mutex);
    return contexts.by_id.try_emplace(id, context, id).first->second;
}

// All of it is made at the first use, since allocating may make later copies wait for running kernels.
Resources::Resources(Context its_context, unsigned long long its_id) : context(its_context), id(its_id) {
    const Current current(context);
    // Or else the application's cudaMemcpy could return before its bytes are there. The attribute of a single
    // pointer would fail on mapped memory. Allocating pinned memory, below, waits for the copies so far.
    unsigned flags = 0;
    driver().get_context_flags(&flags);
    if (!(flags & kContextSyncMemops))
        driver().set_context_flags((flags & ~kContextMapsHost) | kContextSyncMemops);

    driver().create_stream(&awaited, kStreamNonBlocking);
    driver().create_stream(&polled, kStreamNonBlocking);
    pinned_.reserve(kPinnedBuffers);
    void* memory = nullptr;
    if (driver().allocate_pinned.attempt(&memory, kPinnedBuffers * kPinnedBytes, 0) != kSuccess) return;
    for (size_t i = 0; i < kPinnedBuffers; ++i)
        pinned_.push_back(static_cast<std::byte*>(memory) + i * kPinnedBytes);
}

Event Resources::take_event() {
    const std::lock_guard lock(mutex_);
    Event event = nullptr;
    if (events_.empty()) {
        if (events_made_ == events_.capacity()) events_.reserve(2 * events_made_ + 1); // for give_back()
        driver().create_event(&event, kEventWithoutTiming);
        ++events_made_;
    } else {
        event = events_.back();
        events_.pop_back();
    }
    return event;
}

void Resources::give_back(Event event) noexcept {
    const std::lock_guard lock(mutex_);
    events_.push_back(event);
}

std::byte* Resources::take_pinned() noexcept {
    const std::lock_guard lock(mutex_);
    if (pinned_.empty()) return nullptr;
    std::byte* const pinned = pinned_.back();
    pinned_.pop_back();
    return pinned;
}

void Resources::give_back(std::byte* pinned) noexcept {
    const std::lock_guard lock(mutex_);
    pinned_.push_back(pinned);
}

bool Resources::is_alive() const noexcept {
    unsigned long long id_now = 0;
    return driver().get_context_id.attempt(context, &id_now) == kSuccess && id_now == id;
}

void Resources::require_alive() const {
    if (!is_alive())
        fail(FI_EIO, "the buffer's CUDA context has been destroyed; keep it until its operations complete");
}

Result Resources::await(Stream stream) const noexcept {
    const OutsideCapture outside_capture;
    if (!is_alive()) return kErrorContextIsDestroyed;
    if (const Result refusal = driver().push_context.attempt(context); refusal != kSuccess) return refusal;
    const Result result = driver().await_stream.attempt(stream);
    Context popped = nullptr;
    driver().pop_context.attempt(&popped);
    return result;
}

} // namespace ibx::cuda
