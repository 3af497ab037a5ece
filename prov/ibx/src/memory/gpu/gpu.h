#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>

#include "memory/gpu/properties.h"
#include "memory/pages.h"
#include "support/handles.h"

// The GPUs and their memory, with the vendor hidden. Any thread may call these. Those that are not noexcept
// throw a Failure with the driver's text.
namespace ibx::gpu {

// The first call of either loads the driver. All that follows is_driver_loaded() needs a GPU.
std::span<const Properties> gpus();
const std::string& why_none();

// Whether anybody in the process has loaded it.
bool is_driver_loaded() noexcept;

// libfabric's FI_HMEM_DISABLE_P2P.
bool is_p2p_disabled();

bool can_access_peer(int gpu, int peer) noexcept;

// Nothing for host memory, pinned or not.
std::optional<Allocation> find(const void* address) noexcept;
// For memory that was found before. It may have been freed since.
Allocation require(const void* address);
inline bool is_still_there(const void* address, uint64_t id) noexcept {
    const std::optional<Allocation> allocation = find(address);
    return allocation && allocation->id == id;
}

// Makes what copies in its context will need, so that no later one has to. From then on, the application's
// blocking copies in that context have ended when they return.
void prepare(const Allocation& allocation);

// Between the host and that allocation. On return the host, or the GPU, can see the bytes.
void copy(void* to, const void* from, size_t size, const Allocation& allocation);

// Lets the GPU see what adapters have written. It needs Properties::driver_can_flush.
void flush(const Allocation& allocation);

// No descriptor if the driver cannot export these pages.
UniqueFd export_dmabuf(const Allocation& allocation, PageRange pages) noexcept;

// A little memory for trying out an adapter: on the GPU given, or the calling thread's, or else the first.
class TrialMemory {
public:
    static constexpr size_t kBytes = 64 << 10;

    explicit TrialMemory(std::optional<int> gpu = std::nullopt);
    TrialMemory(const TrialMemory&) = delete;
    ~TrialMemory();

    std::byte* data() const { return data_; }

private:
    void* context_ = nullptr;
    std::byte* data_ = nullptr;
};

} // namespace ibx::gpu
