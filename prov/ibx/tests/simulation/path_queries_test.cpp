// How often the subnet administrator is asked for a path.
#include <deque>

#include "simulation/stage.h"

namespace ibx::simulation {
namespace {

constexpr size_t kPeers = 12;

sim::Config on_infiniband(bool stepped = false) {
    return {.personality = sim::Personality::infiniband, .adapters = 3, .stepped = stepped};
}

uint64_t queries() { return sim::counters().path_queries; }

void reach_new_peer(Node& caller, int adapter) {
    Node peer(on_adapter(adapter));
    exchange(caller, caller.insert(peer.name()), peer, 8);
}

TEST(PathQueries, AreOneForEachHostAlsoWhenConnectsStartTogether) {
    const Stage stage(on_infiniband(true));
    Node caller(on_adapter(0));
    std::deque<Node> peers;
    for (size_t index = 0; index < kPeers; ++index) peers.emplace_back(on_adapter(1 + int(index % 2)));
    for (const Node& peer : peers) caller.inject(caller.insert(peer.name()), {}, 1);
    for (Node& peer : peers) peer.finish(peer.receive({}, 1));
    EXPECT_EQ(queries(), 2U);
    Node in_other_domain(on_adapter(0));
    exchange(in_other_domain, in_other_domain.insert(peers[0].name()), peers[0], 8);
    EXPECT_EQ(queries(), 2U);
}

TEST(PathQueries, AreSeparateForEachTypeOfService) {
    Stage stage(on_infiniband());
    Node peer(on_adapter(1));
    Node first(on_adapter(0));
    exchange(first, first.insert(peer.name()), peer, 8);
    stage.set("FI_IBX_TOS", "40");
    Node second(on_adapter(0));
    exchange(second, second.insert(peer.name()), peer, 8);
    EXPECT_EQ(queries(), 2U);
}

TEST(PathQueries, AreRepeatedOnceTheLocalLidHasChanged) {
    const Stage stage(on_infiniband());
    Node caller(on_adapter(0));
    Node peer(on_adapter(1));
    exchange(caller, caller.insert(peer.name()), peer, 8);
    sim::change_lid(0, 77);
    pass(100ms);
    reach_new_peer(caller, 1);
    EXPECT_EQ(queries(), 2U);
}

// No event tells a host that another has a new LID.
TEST(PathQueries, AreRepeatedWhenAConnectGoesUnanswered) {
    const Stage stage(on_infiniband());
    Node caller(on_adapter(0));
    Node peer(on_adapter(1));
    Node late(on_adapter(1));
    exchange(caller, caller.insert(peer.name()), peer, 8);
    sim::change_lid(1, 77, false);
    exchange(caller, caller.insert(late.name()), late, 8);
    EXPECT_EQ(queries(), 2U);
}

TEST(PathQueries, AreRepeatedWhenAnOldPathLeadsToAnotherHost) {
    const Stage stage(on_infiniband());
    Pair pair(on_adapter(0), on_adapter(1));
    pair.warm_up();
    pass(1min);
    sim::change_lid(1, 77, false);
    sim::change_lid(2, 2, false);
    Node late(on_adapter(1));
    exchange(pair.a, pair.a.insert(late.name()), late, 8);
    EXPECT_EQ(pair.a.statistic("peers_lost"), 0U);
}

} // namespace
} // namespace ibx::simulation
