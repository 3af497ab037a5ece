// What it costs to take and return a lease from the verbs link's registration cache.
#include <benchmark/benchmark.h>
#include <sys/mman.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <future>
#include <thread>
#include <vector>

#include "harness/system_calls.h"
#include "link/device.h"
#include "memory/mappings.h"
#include "memory/registration_cache.h"
#include "support/failure.h"
#include "support/handles.h"

namespace ibx {
namespace {

Device open_device() {
    const Settings settings = Settings::from_environment();
    for (const Port& port : verbs_driver().ports(settings)) {
        if (port.up && !port.addresses.empty()) return verbs_driver().open(port, settings);
    }
    fail(FI_ENODATA, "no adapter is up; run this through scripts/on-verbs");
}

// Takes turns between two buffers, with room in the cache for `entries`.
void lease_in_turns(benchmark::State& state, const char* entries, const Mapping& buffers) {
    setenv("FI_MR_CACHE_MAX_COUNT", entries, 1);
    const auto device = open_device();
    const size_t size = buffers.size() / 2;
    size_t offset = 0;
    for ([[maybe_unused]] auto iteration : state) {
        offset = size - offset;
        if (!device.cache->acquire(buffers.data() + offset, size, Access::remote_read)) {
            fail(FI_ENOMEM, "registering failed");
        }
    }
    Statistics statistics;
    device.cache->report(statistics);
    state.counters["registrations"] = {double(statistics.find("registrations").value()),
                                       benchmark::Counter::kAvgIterations};
    state.counters["scans"] = double(statistics.find("mapping_scans").value());
}

Mapping populated(size_t size, int sharing = MAP_PRIVATE) {
    return {size, PROT_READ | PROT_WRITE, sharing | MAP_ANONYMOUS | MAP_POPULATE};
}

void lease_in_turns(benchmark::State& state, const char* entries) {
    lease_in_turns(state, entries, populated(2 * state.range(0)));
}

void hit(benchmark::State& state) { lease_in_turns(state, "2"); }
void miss(benchmark::State& state) { lease_in_turns(state, "1"); }
void no_cache(benchmark::State& state) { lease_in_turns(state, "0"); }

void hit_beside_a_thread(benchmark::State& state) {
    std::promise<void> finished;
    const std::jthread other([done = finished.get_future()] { done.wait(); });
    hit(state);
    finished.set_value();
}

// As many further mappings as the benchmark's argument says. They lie before what was mapped earlier.
Mapping crowd(const benchmark::State& state) {
    Mapping pages(state.range(0) * page_size(), PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS);
    for (size_t offset = 0; offset < pages.size(); offset += 2 * page_size())
        mprotect(pages.data() + offset, page_size(), PROT_READ);
    return pages;
}

void one_scan(benchmark::State& state) {
    const Mapping buffer = populated(page_size()), others = crowd(state);
    for ([[maybe_unused]] auto iteration : state)
        benchmark::DoNotOptimize(OwnMappings::scan(PageRange::around(buffer.data(), 1)));
}

// In a thread, since the ioctl stays denied for as long as that lives.
void crowded_miss(benchmark::State& state, int sharing, bool old_kernel) {
    std::async(std::launch::async, [&] {
        if (old_kernel) test::deny_mapping_query();
        const Mapping buffers = populated(2 * page_size(), sharing), others = crowd(state);
        lease_in_turns(state, "1", buffers);
    }).get();
}

// The two copies of a message that goes by frames, the sender's and the receiver's. Each goes round more
// memory than the processor's caches hold if the second argument is 1.
void copy_through_frames(benchmark::State& state) {
    constexpr size_t kFrame = 8 << 10;
    const size_t size = state.range(0), span = state.range(1) ? size_t{128} << 20 : size;
    const Mapping source = populated(span), sent = populated(size), received = populated(span),
                  sink = populated(span);
    size_t start = 0;
    for ([[maybe_unused]] auto iteration : state) {
        // A stride that the prefetcher does not follow from one message to the next.
        start = (start + 37 * size) % span;
        for (size_t offset = 0; offset < size; offset += kFrame) {
            std::memcpy(sent.data() + offset, source.data() + start + offset, kFrame);
            std::memcpy(sink.data() + start + offset, received.data() + start + offset, kFrame);
        }
        benchmark::ClobberMemory();
    }
}

void sizes(benchmark::internal::Benchmark* benchmark) {
    benchmark->Arg(64 << 10)->Arg(1 << 20)->UseRealTime();
}

void crowds(benchmark::internal::Benchmark* benchmark) { benchmark->Arg(50)->Arg(500)->Arg(5000); }

BENCHMARK(hit)->Apply(sizes);
BENCHMARK(hit_beside_a_thread)->Apply(sizes);
BENCHMARK(miss)->Apply(sizes);
BENCHMARK(no_cache)->Apply(sizes);
BENCHMARK(copy_through_frames)->ArgsProduct({{16 << 10, 32 << 10, 64 << 10, 128 << 10, 256 << 10}, {0, 1}});
BENCHMARK(one_scan)->Apply(crowds);
BENCHMARK_CAPTURE(crowded_miss, watched, MAP_PRIVATE, false)->Apply(crowds);
BENCHMARK_CAPTURE(crowded_miss, refused, MAP_SHARED, false)->Apply(crowds);
BENCHMARK_CAPTURE(crowded_miss, watched_on_old_kernel, MAP_PRIVATE, true)->Apply(crowds);
BENCHMARK_CAPTURE(crowded_miss, refused_on_old_kernel, MAP_SHARED, true)->Apply(crowds);

} // namespace
} // namespace ibx

int main(int count, char** arguments) try {
    benchmark::Initialize(&count, arguments);
    if (benchmark::ReportUnrecognizedArguments(count, arguments)) return 2;
    benchmark::RunSpecifiedBenchmarks();
} catch (const ibx::Failure& failure) {
    std::fprintf(stderr, "%s\n", failure.what());
    return 1;
}
