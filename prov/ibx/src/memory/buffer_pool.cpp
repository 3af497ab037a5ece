#include "memory/buffer_pool.h"

#include <sys/mman.h>

#include <algorithm>

#include "memory/memlock.h"
#include "support/failure.h"
#include "support/log.h"
#include "support/threads/cancellation.h"

namespace ibx {
namespace {

constexpr size_t kCacheLine = 64;
constexpr size_t kHugePage = 2 << 20;

// After a step has failed, this many takes fail at once before the next attempt.
constexpr unsigned kFailedTakesBetweenAttempts = 1024;

} // namespace

BufferPool::BufferPool(RegistrationCache& cache, const Shape& shape)
    : cache_(cache), shape_(shape), stride_(align_up(shape.buffer_size, kCacheLine)) {
    add_step(shape_.first_step);
}

void BufferPool::report(Statistics& statistics) const { statistics.add("pool_bytes", registered_bytes_); }

// Growing by a quarter keeps both the waste and the number of registrations small. A pool of two huge
// pages or more can afford to grow by whole ones.
size_t BufferPool::next_step() const {
    const size_t huge_step = std::max<size_t>(kHugePage / stride_, 1);
    return registered_bytes_ >= 2 * kHugePage ? huge_step : std::max(capacity() / 4, shape_.first_step);
}

bool BufferPool::grow() noexcept {
    if (takes_to_fail_ > 0) {
        --takes_to_fail_;
        return false;
    }
    const Uncancellable uncancellable;
    for (size_t count = next_step(); count > 0; count /= 2) {
        try {
            add_step(count);
            return true;
        } catch (const std::exception& caught) {
            if (count > 1) continue;
            if (!std::exchange(warned_, true)) log::error("making do with ", capacity(), " ", caught.what());
            takes_to_fail_ = kFailedTakesBetweenAttempts;
        }
    }
    return false;
}

void BufferPool::add_step(size_t count) {
    // Huge pages pay when rounding up to them wastes less than a buffer.
    const bool huge = align_up(count * stride_, kHugePage) - count * stride_ < stride_;
    const size_t unit = huge ? kHugePage : page_size();
    const size_t size = align_up(count * stride_, unit);
    Mapping memory(size + unit - page_size(), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS);
    auto* start = reinterpret_cast<std::byte*>(align_up(reinterpret_cast<uintptr_t>(memory.data()), unit));
    madvise(memory.data(), memory.size(), huge ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
    cache_.placement().bind(memory.data(), memory.size());

    Registration registration = cache_.pin(start, size, Access::local_write | Access::relaxed);
    if (!registration) fail(FI_ENOMEM, shape_.purpose, ": ", explain_pin_failure(registration.error(), size));
    const AdapterKeys keys = registration.keys();
    const size_t first = capacity();
    steps_.reserve(steps_.size() + 1);
    buffers_.resize(first + count);
    steps_.push_back({std::move(memory), std::move(registration)});
    registered_bytes_ += size;
    for (size_t i = count; i-- > 0;) {
        give(&(buffers_[first + i] = {start + i * stride_, keys}));
    }
}

} // namespace ibx
