// The setting for tests that go through fi_* with the simulated adapter and virtual time beneath.
#pragma once

#include <list>

#include "harness/harness.h"
#include "harness/mapping.h"
#include "sim/control.h"
#include "simulation/virtual_time.h"

namespace ibx::simulation {

using namespace ibx::test;
using test::Mapping; // not the provider's

constexpr Span kPeerTimeout = 6s;
constexpr Span kConnectTimeout = 3s;
// By then both sides have given up a connection that has no path.
constexpr Span kTooLongAnOutage = kPeerTimeout * 7 / 5;

// Not a std::exception, so that code which expects clean errors does not take it for one.
struct Stalled {};

// While it lives, the harness's waits make things happen and time pass. One that lasts too long throws
// Stalled. At its end no verbs or rdma_cm object may be left.
class Stage {
public:
    explicit Stage(const sim::Config& config = {});
    Stage(const Stage&) = delete;
    ~Stage();

    void set(const char* name, const std::string& value);

private:
    std::list<Setting> settings_;
};

inline uint64_t number_from(const char* name, uint64_t otherwise) {
    return variable(name).empty() ? otherwise : std::stoull(variable(name));
}

inline bool on_iwarp() { return sim::personality_from_environment() == sim::Personality::iwarp; }

// Options for an endpoint on the given adapter.
Options on_adapter(int adapter, Options options = {}, uint16_t port = 0);

// The number after " name=" in a line of a state dump.
uint64_t field(const std::string& line, const std::string& name);
// The lines of a state dump that describe a connected queue pair.
std::vector<std::string> connections_of(const Node& node);
// The number of the node's only queue pair.
uint32_t queue_pair_of(const Node& node);

} // namespace ibx::simulation
