#include <benchmark/benchmark.h>
#include <sys/resource.h>

#include <cstdio>
#include <exception>

#include "counting/counting.h"
#include "options.h"
#include "timing/timing.h"

namespace {

// Hundreds of endpoints in one process need more than the usual 1,024 descriptors.
void raise_descriptor_limit() {
    rlimit limit{};
    getrlimit(RLIMIT_NOFILE, &limit);
    limit.rlim_cur = limit.rlim_max;
    setrlimit(RLIMIT_NOFILE, &limit);
}

} // namespace

int main(int argc, char** argv) try {
    using namespace ibx::bench;
    benchmark::Initialize(&argc, argv, print_usage);
    const Options options = parse_options(std::span(argv, argc).subspan(1));
    raise_descriptor_limit();
    return options.count.empty() ? time_cases(options) : count_work(options);
} catch (const std::exception& error) {
    std::fprintf(stderr, "%s: %s\n", argv[0], error.what());
    return 1;
}
