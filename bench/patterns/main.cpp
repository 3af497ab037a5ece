// Runs patterns for bench/growth, and prints a line of JSON for each measurement and each outcome.
//
//   ibx_bench_growth                         lists the patterns
//   ibx_bench_growth NAME N [NAME N]...      runs each at that size
#include <malloc.h>
#include <valgrind/callgrind.h>

#include <algorithm>
#include <cstdio>

#include "harness/environment.h"
#include "patterns/pattern.h"
#include "patterns/rig.h"

namespace ibx::growth {
namespace {

void list(const Patterns& patterns) {
    constexpr const char* kUnits[] = {"messages", "members", "endpoints", "domains"};
    for (const Pattern& pattern : patterns) {
        std::printf("{\"name\": \"%s\", \"unit\": \"%s\", \"depends_on_link\": %s}\n", pattern.name.c_str(),
                    kUnits[pattern.unit], pattern.depends_on_link ? "true" : "false");
    }
}

// After a failure the remaining patterns still run.
void run(const Pattern& pattern, size_t size) {
    // Otherwise a small run would fit into pages that an earlier one touched, and only a large one would
    // fault.
    malloc_trim(0);
    bool happened = true;
    try {
        pattern.run(size);
    } catch (const std::exception& error) {
        std::fprintf(stderr, "%s, N = %zu: %s\n", pattern.name.c_str(), size, error.what());
        happened = false;
    }
    std::printf("{\"happened\": %s}\n", happened ? "true" : "false");
}

void run_named(const Patterns& patterns, std::span<char*> arguments) {
    require(arguments.size() % 2 == 0, "the arguments are pairs of a name and a size");
    allow_all_descriptors();
    open_domain(); // Starting libfabric under callgrind's instrumentation would take seconds.
    CALLGRIND_START_INSTRUMENTATION;
    for (; !arguments.empty(); arguments = arguments.subspan(2)) {
        const auto named = std::find_if(patterns.begin(), patterns.end(),
                                        [&](const Pattern& pattern) { return pattern.name == arguments[0]; });
        require(named != patterns.end(), "each name is one that a run without arguments lists");
        run(*named, std::stoul(arguments[1]));
    }
}

} // namespace
} // namespace ibx::growth

int main(int argc, char** argv) try {
    using namespace ibx::growth;
    Patterns patterns;
    for (const auto add : {add_matching, add_cancelling, add_peers, add_connecting, add_sets}) add(patterns);
    if (argc == 1)
        list(patterns);
    else
        run_named(patterns, std::span(argv, argc).subspan(1));
    return 0;
} catch (const std::exception& error) {
    std::fprintf(stderr, "%s: %s\n", argv[0], error.what());
    return 1;
}
