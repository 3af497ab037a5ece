#include "simulation/stage.h"

#include <sstream>

namespace ibx::simulation {
namespace {

constexpr Span kLongestRun = 2min;

// libfabric reads it once, at its first call.
[[maybe_unused]] const int kProviderPathSet = setenv("FI_PROVIDER_PATH", IBX_SIMULATION_DIRECTORY, 1);

std::string text_of(Span span) { return std::to_string(span / 1ms) + "ms"; }

// Called after the waiting thread has polled. What one poll sends, the next may find, so a few come first.
void make_things_happen(unsigned& idle_rounds, Span& waited) {
    constexpr unsigned kIdleRoundsBeforeSkipping = 3;
    if (run_pending() || ++idle_rounds < kIdleRoundsBeforeSkipping) return;
    idle_rounds = 0;
    const Span before = elapsed();
    skip_ahead(1s);
    waited += elapsed() - before;
    if (waited < kLongestRun) return;
    waited = {};
    throw Stalled();
}

} // namespace

Stage::Stage(const sim::Config& config) {
    sim::reset(config);
    restart_time(config.seed);
    set("FI_IBX_LINK", "verbs");
    set("FI_IBX_RAILS", "1"); // or each node would take the others' adapters for its own
    set("FI_IBX_PEER_TIMEOUT", text_of(kPeerTimeout));
    set("FI_IBX_CONNECT_TIMEOUT", text_of(kConnectTimeout));
    set("FI_IBX_CLOSE_TIMEOUT", "500ms");
    set("FI_IBX_PROGRESS_INTERVAL", "10ms");
    while_waiting([idle_rounds = 0U, waited = Span{}]() mutable { make_things_happen(idle_rounds, waited); });
}

Stage::~Stage() {
    while_waiting({});
    sim::on_point({});
    sim::on_frame({});
    sim::on_datagram({});
    sim::on_accept({});
    const sim::LiveObjects live = sim::live_objects();
    EXPECT_TRUE(live == sim::LiveObjects{})
        << "left alive: " << live.protection_domains << " protection domains, " << live.regions
        << " regions, " << live.completion_queues << " completion queues, " << live.queue_pairs
        << " queue pairs, " << live.ids << " ids, " << live.event_channels << " event channels, "
        << live.lists << " lists";
}

void Stage::set(const char* name, const std::string& value) { settings_.emplace_front(name, value.c_str()); }

Options on_adapter(int adapter, Options options, uint16_t port) {
    options.source = Address::parse(sim::ipv4_address(adapter).c_str(), port);
    return options;
}

uint64_t field(const std::string& line, const std::string& name) {
    const size_t start = line.find(" " + name + "=");
    require(start != std::string::npos, "the dump has the field");
    return std::stoull(line.substr(start + name.size() + 2));
}

std::vector<std::string> connections_of(const Node& node) {
    std::vector<std::string> lines;
    std::istringstream dump(node.dump());
    for (std::string line; std::getline(dump, line);) {
        if (line.find("state=connected queue_pair=") != std::string::npos) lines.push_back(line);
    }
    return lines;
}

uint32_t queue_pair_of(const Node& node) {
    const auto connections = connections_of(node);
    require(connections.size() == 1, "the node has one connection");
    return field(connections[0], "queue_pair");
}

} // namespace ibx::simulation
