#include "timing/case.h"

#include <algorithm>

namespace ibx::bench {
namespace {

constexpr size_t kLargestMessage = size_t{64} << 20;
constexpr size_t kWindowBytes = size_t{32} << 20;

// Both processes make the same cases in the same order, so they agree on this.
uint64_t next_serial() {
    static uint64_t serial = 0;
    return ++serial;
}

uint64_t seed_of(uint64_t serial, bool leader) { return 2 * serial + (leader ? 1 : 0); }

Seconds measure_distance(Partner& partner) {
    constexpr size_t kRoundTrips = 16;
    Seconds best = Seconds::max();
    for (int attempt = 0; attempt < 4; ++attempt) {
        const auto start = Clock::now();
        partner.bounce(2, kRoundTrips);
        best = std::min<Seconds>(best, Clock::now() - start);
    }
    return best / (2 * kRoundTrips);
}

} // namespace

Case::Case(const Side& side, size_t size)
    : side_(side),
      endpoint_(side.endpoint),
      source_(side.mirror.of(side.buffers.source(size))),
      sink_(side.mirror.of(side.buffers.sink(size))),
      serial_(next_serial()) {
    fill_pattern(side.buffers.source(size), seed_of(serial_, leading()));
    side.mirror.upload(side.buffers.source(size));
}

std::optional<Timing> Case::run_and_check(size_t iterations) {
    const Bytes sink = side_.buffers.sink(sink_.size());
    std::memset(sink.data(), 0, sink.size());
    side_.mirror.upload(sink);
    side_.partner.barrier(endpoint_);
    const Seconds distance_before = measure_distance(side_.partner);
    const Seconds elapsed = timed_run(iterations);
    side_.partner.barrier(endpoint_);
    const Seconds distance_after = measure_distance(side_.partner);

    const bool right_here = data_is_right();
    const bool right_there = unpack<bool>(side_.partner.exchange(pack(right_here), endpoint_));
    if (!right_here || !right_there) return std::nullopt;
    return Timing{elapsed, distance_before, distance_after};
}

Seconds Case::timed_run(size_t iterations) {
    const auto start = Clock::now();
    run(iterations);
    return Clock::now() - start;
}

bool Case::sink_holds_partners_data() const {
    const Bytes sink = side_.buffers.sink(sink_.size());
    side_.mirror.download(sink);
    return holds_pattern(sink, seed_of(serial_, !leading()));
}

std::vector<size_t> powers_of(size_t factor, size_t first) {
    std::vector<size_t> sizes;
    for (size_t size = first; size <= kLargestMessage; size *= factor) sizes.push_back(size);
    return sizes;
}

size_t window_for(size_t size) { return std::clamp<size_t>(kWindowBytes / size, 1, 64); }

} // namespace ibx::bench
