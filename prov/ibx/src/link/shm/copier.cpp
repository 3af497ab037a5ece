#include "link/shm/copier.h"

#ifdef __SSE2__
#include <emmintrin.h>
#endif

#include <cstring>

#include "link/shm/layout.h"
#include "support/long_copy.h"

namespace ibx::shm {
namespace {

// A run of messages in each round goes the way that is not advised. Only its last ones find the caches
// as that way would leave them. It comes late enough for the pages of the bulk area to have been touched.
constexpr uint16_t kStartOfRun = 8;
constexpr uint16_t kMessagesPerRun = 4;
constexpr uint16_t kMessagesPerRound = 128;
constexpr uint16_t kMessagesPerSettledRound = 1024;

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

// Only timing depends on this, so it need not be a fence that the compiler knows of.
void await_stores() {
#ifdef __SSE2__
    _mm_mfence();
#endif
}

void copy_with(Stores stores, std::byte* to, const std::byte* from, size_t size) {
    if (stores == Stores::non_temporal) return copy_past_cache(to, from, size);
    copy_long(to, from, size);
}

} // namespace

Pace pace_of(Duration time, size_t bytes) {
    return static_cast<Pace>(
        std::clamp<int64_t>(1000 * time.count() / static_cast<int64_t>(bytes), 1, UINT16_MAX));
}

Trial Copier::fill(std::byte* to, const std::byte* from, size_t size, Advice advice) noexcept {
    if (--fills_left_ >= kTrialsPerRound) {
        copy_with(advice.stores_for(size), to, from, size);
        return {};
    }
    if (fills_left_ == 0) fills_left_ = kFillsPerRound;

    // The fences charge this copy with all of its own stores, and with no earlier ones.
    last_tried_ = other(last_tried_);
    await_stores();
    const TimePoint start = now();
    copy_with(last_tried_, to, from, size);
    await_stores();
    return {pace_of(now() - start, size), last_tried_};
}

bool Copier::chooses_zero_copy(size_t length, Advice advice) noexcept {
    if (!advice.can_read) return false;
    const uint16_t round = advice.settled.holds(length) ? kMessagesPerSettledRound : kMessagesPerRound;
    const uint16_t place = messages_[length_class(length)]++ % round;
    const bool is_trial = place >= kStartOfRun && place < kStartOfRun + kMessagesPerRun;
    const bool is_advised = advice.zero_copy.holds(length);
    if (is_trial && is_advised) fills_left_ = kTrialsPerRound;
    return is_advised != is_trial;
}

} // namespace ibx::shm
