#pragma once

#include <array>
#include <optional>

#include "transport/transport.h"

namespace ibx::bench {

struct Options {
    TransportOptions transport;
    std::optional<std::array<unsigned, 2>> cpus;
    size_t max_size = size_t{64} << 20;
    bool serve = false;
    std::string count; // empty: time the cases instead
    size_t rounds = 256;
    size_t settle_us = 0;
};

void print_usage();
// Takes the arguments that Google Benchmark left over.
Options parse_options(std::span<char*> arguments);

} // namespace ibx::bench
