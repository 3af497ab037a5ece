#include "memory/gpu/gpu.h"

#include <dlfcn.h>

#include <cstdlib>

#include "memory/gpu/cuda.h"
#include "support/failure.h"
#include "support/parse.h"

namespace ibx::gpu {

using cuda::driver;
using cuda::pointer_to;

std::span<const Properties> gpus() { return cuda::installation().gpus; }

const std::string& why_none() { return cuda::installation().absence; }

bool is_driver_loaded() noexcept {
    return bool(Handle<void, dlclose>(dlopen(cuda::kDriverName, RTLD_NOW | RTLD_NOLOAD)));
}

bool is_p2p_disabled() {
    constexpr char kName[] = "FI_HMEM_DISABLE_P2P";
    const char* const text = std::getenv(kName);
    try {
        return text && !trimmed(text).empty() && parse_switch(trimmed(text));
    } catch (const Failure& failure) {
        fail(FI_EINVAL, kName, "=", quote(text), ": ", failure.what());
    }
}

bool can_access_peer(int gpu, int peer) noexcept {
    cuda::Device first = 0, second = 0;
    int can = 0;
    driver().get_device.attempt(&first, gpu);
    driver().get_device.attempt(&second, peer);
    driver().can_access_peer.attempt(&can, first, second);
    return gpu == peer || can != 0;
}

std::optional<Allocation> find(const void* address) noexcept {
    using enum cuda::PointerAttribute;
    const Uncancellable uncancellable;
    Allocation found{};
    unsigned type = 0, managed = 0, shareable = 0;
    cuda::PointerAttribute asked[] = {memory_type, is_managed, has_ipc_handle, range_start,
                                      range_size,  buffer_id,  device_ordinal, context};
    void* values[] = {&type,       &managed,  &shareable, &found.start,
                      &found.size, &found.id, &found.gpu, &found.context};
    static_assert(std::size(asked) == std::size(values));
    if (driver().describe_pointer.attempt(std::size(asked), asked, values, pointer_to(address)) !=
            cuda::kSuccess ||
        (type != cuda::kMemoryTypeDevice && !managed))
        return std::nullopt;
    found.is_managed = managed;
    found.is_plain = shareable && !managed;
    return found;
}

Allocation require(const void* address) {
    const std::optional<Allocation> allocation = find(address);
    if (!allocation)
        fail(FI_EIO, "the CUDA driver knows no memory at ", hex(pointer_to(address)),
             "; keep a buffer allocated while it is registered or in use");
    return *allocation;
}

void prepare(const Allocation& allocation) { cuda::Resources::of(allocation); }

void copy(void* to, const void* from, size_t size, const Allocation& allocation) {
    const cuda::Resources& resources = cuda::Resources::of(allocation);
    const cuda::Current current(resources.context);
    driver().copy(pointer_to(to), pointer_to(from), size, resources.awaited);
    driver().await_stream(resources.awaited);
}

void flush(const Allocation& allocation) {
    const cuda::Current current(cuda::Resources::of(allocation).context);
    driver().flush_rdma_writes(cuda::kFlushCurrentContext, cuda::kWritesOrderedForOwner);
}

UniqueFd export_dmabuf(const Allocation& allocation, PageRange pages) noexcept try {
    if (!gpus()[allocation.gpu].has_dmabuf) return {};
    const cuda::Current current(cuda::context_of(allocation));
    int fd = -1;
    driver().export_range(&fd, pages.start, pages.size(), cuda::kHandleTypeDmabuf, 0);
    return UniqueFd(fd);
} catch (const std::exception&) {
    return {};
}

TrialMemory::TrialMemory(std::optional<int> gpu) {
    cuda::Context context = nullptr;
    if (!gpu) driver().get_context(&context);
    context_ = context = context ? context : cuda::primary_context(gpu.value_or(0));
    const cuda::Current current(context);
    cuda::Pointer memory = 0;
    driver().allocate(&memory, kBytes);
    data_ = reinterpret_cast<std::byte*>(memory);
}

TrialMemory::~TrialMemory() try {
    const cuda::Current current(static_cast<cuda::Context>(context_));
    driver().free(pointer_to(data_));
} catch (const std::exception&) {
    return; // the context is broken, and takes the memory with it
}

} // namespace ibx::gpu
