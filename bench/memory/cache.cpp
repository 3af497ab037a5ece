// What it costs to take and return a lease from the verbs link's registration cache.
#include <benchmark/benchmark.h>
#include <sys/mman.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <future>
#include <thread>

#include "link/device.h"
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
void lease_in_turns(benchmark::State& state, const char* entries) {
    setenv("FI_MR_CACHE_MAX_COUNT", entries, 1);
    const auto device = open_device();
    const size_t size = state.range(0);
    const Mapping buffers(2 * size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE);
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

void sizes(benchmark::internal::Benchmark* benchmark) {
    benchmark->Arg(64 << 10)->Arg(1 << 20)->UseRealTime();
}

BENCHMARK(hit)->Apply(sizes);
BENCHMARK(hit_beside_a_thread)->Apply(sizes);
BENCHMARK(miss)->Apply(sizes);
BENCHMARK(no_cache)->Apply(sizes);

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
