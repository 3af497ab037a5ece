#pragma once

#include <sys/types.h>

#include <chrono>
#include <optional>
#include <string>
#include <vector>

namespace ibx::proxyd {

struct Options {
    std::string socket;
    std::vector<uid_t> users;
    size_t most_clients = 256;
    size_t most_clients_per_user = 0; // parse() works out the default
    size_t most_connections = 1024;   // of one client, with its listeners and the requests that wait for it
    size_t most_memory = size_t{5} << 30; // of one client
    std::chrono::microseconds spin{20};   // how long it polls in vain before it sleeps

    // Nothing after --help or --version, which it answers. Throws Failure.
    static std::optional<Options> parse(int argc, char** argv, const std::string& default_socket);
};

} // namespace ibx::proxyd
