#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>

// Copies from another process's GPU memory on this host, by CUDA IPC, through a cache of mappings. Any thread
// may call these.
namespace ibx::gpu {

// Names a place in an allocation, as an RTS carries it.
struct Export {
    uint64_t process; // random
    uint64_t id;      // as Allocation's
    uint64_t start;   // of the allocation, in its own process
    uint64_t size;
    uint64_t offset;
    std::array<char, 64> handle;
};

// Nothing unless the range lies in one plain allocation.
std::optional<Export> export_range(const void* start, size_t size) noexcept;

// A copy from GPU to GPU that is under way. Destroying it waits for its end.
class Copy {
public:
    // `from` is not trusted. Null if it cannot be mapped here, or is not that long. Throws Failure.
    static std::unique_ptr<Copy> start(std::byte* to, const Export& from, size_t size);
    virtual ~Copy() = default;

    virtual bool has_ended() noexcept = 0;
    virtual void await() noexcept = 0;
    // After its end: throws the Failure that it has met, if any.
    virtual void check() const = 0;
};

// A mapping keeps the peer's memory allocated even once the peer has freed it. So a thread closes those that
// have been idle for a second or two, and this closes all that are idle now.
void close_idle_mappings() noexcept;

} // namespace ibx::gpu
