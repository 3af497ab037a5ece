#include "options.h"

#include <charconv>
#include <cstdio>
#include <stdexcept>
#include <string_view>

namespace ibx::bench {
namespace {

template <class Number>
Number parse_number(std::string_view name, std::string_view text, Number least) {
    Number number = 0;
    const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
    if (error != std::errc() || end != text.end() || number < least) {
        throw std::invalid_argument(std::string(name) + " takes a whole number from " +
                                    std::to_string(least) + ", not '" + std::string(text) + "'");
    }
    return number;
}

std::array<unsigned, 2> parse_cpus(std::string_view text) {
    const size_t comma = text.find(',');
    if (comma == std::string_view::npos) throw std::invalid_argument("--cpus takes two CPUs, such as 0,1");
    return {parse_number("--cpus", text.substr(0, comma), 0U),
            parse_number("--cpus", text.substr(comma + 1), 0U)};
}

Memory parse_memory(std::string_view text) {
    if (text == "host") return Memory::Host;
    if (text == "cuda") return Memory::Cuda;
    throw std::invalid_argument("--memory takes host or cuda, not '" + std::string(text) + "'");
}

void apply(Options& options, std::string_view name, std::string_view value) {
    if (name == "--provider") {
        options.transport.provider = value;
    } else if (name == "--device") {
        options.transport.device = value;
    } else if (name == "--thread-safe") {
        options.transport.thread_safe = true;
    } else if (name == "--memory") {
        options.transport.memory = parse_memory(value);
    } else if (name == "--cpus") {
        options.cpus = parse_cpus(value);
    } else if (name == "--max-size") {
        options.max_size = parse_number<size_t>(name, value, 8);
    } else if (name == "--serve") {
        options.serve = true;
    } else if (name == "--count") {
        options.count = value;
    } else if (name == "--rounds") {
        options.rounds = parse_number<size_t>(name, value, 1);
    } else if (name == "--settle-us") {
        options.settle_us = parse_number<size_t>(name, value, 0);
    } else {
        throw std::invalid_argument("unknown option '" + std::string(name) + "'; try --help");
    }
}

} // namespace

void print_usage() {
    std::puts(
        R"(Times messages between two pinned processes. bench/compare and bench/count drive this program.

  --provider=NAME    the libfabric provider (ibx)
  --device=NAME      the adapter or libfabric domain (the first)
  --thread-safe      ask libfabric for FI_THREAD_SAFE (FI_THREAD_DOMAIN)
  --memory=KIND      host, or cuda for latency and bandwidth from GPU to GPU (host)
  --cpus=A,B         where the two processes run (the first two CPUs allowed)
  --max-size=BYTES   leave out larger messages (67108864)
  --serve            read one filter per line, and answer each with one line of JSON
  --count=WHAT       instead of timing, count `instructions` (under callgrind) or `verbs` calls
  --rounds=N         operations behind each instruction count (256)
  --settle-us=N      how long a counted operation is given to arrive (0)

Google Benchmark's options apply too, such as --benchmark_filter=REGEX and --benchmark_list_tests.)");
}

Options parse_options(std::span<char*> arguments) {
    Options options;
    for (const std::string_view argument : arguments) {
        const size_t equals = argument.find('=');
        apply(options, argument.substr(0, equals),
              equals == std::string_view::npos ? std::string_view() : argument.substr(equals + 1));
    }
    if (options.transport.memory != Memory::Host && !options.count.empty())
        throw std::invalid_argument("--count goes with host memory only");
    return options;
}

} // namespace ibx::bench
