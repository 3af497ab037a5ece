// Groups the simulated adapters into hosts. Every node sees every adapter, so settings keep each to its own.
#pragma once

#include <set>

#include "simulation/stage.h"

namespace ibx::simulation {

// A host's Nth port is on rail N. Rails share one subnet, or each has a subnet that reaches no other.
enum class Wiring { one_subnet, separate_rails };

// Adapters are numbered rail by rail, so a host's first adapter has the host's own number. It is the one that
// the host's endpoints are named after. All hosts number their ports alike.
class Hosts {
public:
    Hosts(const std::vector<size_t>& port_counts, Wiring wiring);

    // Adds the adapters to the configuration, keeping any speeds and IPv4 addresses that it has.
    [[nodiscard]] sim::Config configure(sim::Config config) const;

    [[nodiscard]] size_t size() const { return adapters_.size(); }
    [[nodiscard]] const std::vector<int>& adapters_of(size_t host) const { return adapters_[host]; }
    [[nodiscard]] size_t host_of(int adapter) const { return places_[adapter].host; }
    // Whether every two hosts have a path that avoids these adapters.
    [[nodiscard]] bool are_connected_without(const std::set<int>& dead) const;

private:
    struct Place {
        size_t host;
        size_t rail;
    };

    [[nodiscard]] int segment_of(int adapter) const;

    Wiring wiring_;
    std::vector<Place> places_;
    std::vector<std::vector<int>> adapters_;
};

// What is opened while this lives has these adapters for its rails, and no other.
class OnHost {
public:
    explicit OnHost(const std::vector<int>& adapters, const char* rails = "auto");

private:
    Setting rails_;
    Setting devices_;
};

} // namespace ibx::simulation
