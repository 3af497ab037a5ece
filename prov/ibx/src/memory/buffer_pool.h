#pragma once

#include <cassert>
#include <deque>
#include <vector>

#include "memory/registration_cache.h"
#include "support/handles.h"

// Owns registered buffers of one size, for frames and bounce buffers, on the device's NUMA node. A pool has
// no lock, and belongs to one link.
namespace ibx {

struct PoolBuffer {
    std::byte* data; // aligned to a cache line
    AdapterKeys keys;
    PoolBuffer* next; // the holder's own while the buffer is taken
};

// It grows in steps, each with one registration, and never shrinks.
class BufferPool {
public:
    struct Shape {
        const char* purpose; // for messages: "receive buffers"
        size_t buffer_size;
        size_t first_step; // buffers
    };

    // Registers the first step, or throws a Failure that says what is needed.
    BufferPool(RegistrationCache& cache, const Shape& shape);
    BufferPool(const BufferPool&) = delete;

    // Null when all are taken and the pool cannot grow. The buffer given back last comes first.
    PoolBuffer* take() noexcept {
        if (!free_ && !grow()) [[unlikely]] {
            return nullptr;
        }
        return std::exchange(free_, free_->next);
    }

    void give(PoolBuffer* buffer) noexcept {
        assert(buffer != free_ && "given back twice");
        buffer->next = std::exchange(free_, buffer);
    }

    size_t capacity() const { return buffers_.size(); }
    void report(Statistics& statistics) const;

private:
    struct Step {
        Mapping memory;
        Registration registration;
    };

    bool grow() noexcept;
    size_t next_step() const;
    void add_step(size_t count);

    PoolBuffer* free_ = nullptr;
    RegistrationCache& cache_;
    Shape shape_;
    size_t stride_;
    size_t registered_bytes_ = 0;
    unsigned takes_to_fail_ = 0;
    bool warned_ = false;
    std::deque<PoolBuffer> buffers_;
    std::vector<Step> steps_;
};

} // namespace ibx
