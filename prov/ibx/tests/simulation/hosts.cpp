#include "simulation/hosts.h"

#include <algorithm>
#include <array>

namespace ibx::simulation {
namespace {

constexpr std::array kSubnets{"192.0.2.", "198.51.100.", "203.0.113."};
constexpr size_t kAddressesPerRail = 16; // in a subnet that the rails share

std::string names_of(const std::vector<int>& adapters) {
    std::string names;
    for (const int adapter : adapters) names += (names.empty() ? "sim" : ",sim") + std::to_string(adapter);
    return names;
}

} // namespace

Hosts::Hosts(const std::vector<size_t>& port_counts, Wiring wiring)
    : wiring_(wiring), adapters_(port_counts.size()) {
    for (size_t rail = 0; rail < kSubnets.size(); ++rail) {
        for (size_t host = 0; host < size(); ++host) {
            if (rail >= port_counts[host]) continue;
            adapters_[host].push_back(places_.size());
            places_.push_back({host, rail});
        }
    }
}

int Hosts::segment_of(int adapter) const { return wiring_ == Wiring::one_subnet ? 0 : places_[adapter].rail; }

sim::Config Hosts::configure(sim::Config config) const {
    config.adapters = places_.size();
    config.ports.resize(places_.size());
    for (int adapter = 0; adapter < config.adapters; ++adapter) {
        const auto [host, rail] = places_[adapter];
        sim::PortShape& port = config.ports[adapter];
        port.segment = segment_of(adapter);
        const size_t number = 1 + host + (wiring_ == Wiring::one_subnet ? rail * kAddressesPerRail : 0);
        if (port.ipv4.empty()) port.ipv4 = kSubnets[port.segment] + std::to_string(number);
        port.ipv6 = "2001:db8:" + std::to_string(port.segment) + "::" + std::to_string(number);
    }
    return config;
}

bool Hosts::are_connected_without(const std::set<int>& dead) const {
    std::vector<unsigned> segments(size()); // a bit for each
    for (int adapter = 0; adapter < std::ssize(places_); ++adapter) {
        if (!dead.contains(adapter)) segments[host_of(adapter)] |= 1U << segment_of(adapter);
    }
    return std::ranges::all_of(segments, [&](unsigned own) {
        return std::ranges::all_of(segments, [own](unsigned other) { return (own & other) != 0; });
    });
}

OnHost::OnHost(const std::vector<int>& adapters, const char* rails)
    : rails_("FI_IBX_RAILS", rails), devices_("FI_IBX_DEVICES", names_of(adapters).c_str()) {}

} // namespace ibx::simulation
