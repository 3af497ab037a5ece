#include "link/shm/copier.h"

#ifdef __SSE2__
#include <emmintrin.h>
#endif

#include <algorithm>
#include <cstring>
#include <utility>

#include "link/link.h"
#include "link/shm/layout.h"

namespace ibx::shm {
namespace {

constexpr unsigned kCopiesPerProbe = 16;
constexpr int kVote = 8;
constexpr int kMostVotes = 3 * kVote;
constexpr Duration kHitLatency = std::chrono::nanoseconds(15);
constexpr Duration kFarLatency = std::chrono::nanoseconds(90); // about what memory takes

void copy_past_cache(std::byte* to, const std::byte* from, size_t size) {
#ifdef __SSE2__
    size_t done = -reinterpret_cast<uintptr_t>(to) % kCacheLine;
    std::memcpy(to, from, done);
    for (; done + kCacheLine <= size; done += kCacheLine) {
        const auto* in = reinterpret_cast<const __m128i*>(from + done);
        auto* out = reinterpret_cast<__m128i*>(to + done);
#pragma GCC unroll 4
        for (size_t i = 0; i < kCacheLine / sizeof *in; ++i)
            _mm_stream_si128(out + i, _mm_loadu_si128(in + i));
    }
    std::memcpy(to + done, from + done, size - done);
    _mm_sfence(); // or the slot's header could pass these stores
#else
    std::memcpy(to, from, size);
#endif
}

} // namespace

void Copier::copy(std::byte* to, const std::byte* from, size_t size) noexcept {
    if (++copies_ % kCopiesPerProbe == 0) probe();
    if (reader_is_far() && size >= kLongFill) return copy_past_cache(to, from, size);
    std::memcpy(to, from, size);
}

void Copier::probe() noexcept {
    const TimePoint start = now();
    const TimePoint before = now();
    const uint32_t latency_probe = latency_probe_->load(std::memory_order_acquire);
    const TimePoint after = now();
    const bool came_from_reader = std::exchange(last_probe_value_, latency_probe) != latency_probe;
    if (came_from_reader) note_line_latency((after - before) - (before - start));
}

void Copier::note_line_latency(Duration latency) noexcept {
    // A cache hit counts for little, since a prefetcher may have fetched the line from a far core.
    const int vote = latency > kFarLatency ? kVote : latency > kHitLatency ? -kVote : -1;
    votes_for_far_ = std::clamp(votes_for_far_ + vote, -kMostVotes, kMostVotes);
}

} // namespace ibx::shm
