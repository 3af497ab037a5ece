// The peer's states: the table of transitions, and the events that drive a real peer through it.

#include <set>

#include "rig.h"
#include "session/disconnect.h"

namespace ibx {
namespace {

constexpr PeerState kStates[] = {PeerState::idle,      PeerState::dialling,  PeerState::backing_off,
                                 PeerState::accepting, PeerState::connected, PeerState::leaving,
                                 PeerState::ended};
constexpr PeerEvent kEvents[] = {PeerEvent::dial,
                                 PeerEvent::back_off,
                                 PeerEvent::accept,
                                 PeerEvent::link_up,
                                 PeerEvent::agree_to_disconnect,
                                 PeerEvent::hang_up,
                                 PeerEvent::hang_up_for_good};

std::set<PeerState> states_that_lead_to(PeerState target) {
    std::set<PeerState> sources;
    for (const PeerState state : kStates) {
        for (const PeerEvent event : kEvents) {
            if (state != target && next_state(state, event) == target) sources.insert(state);
        }
    }
    return sources;
}

TEST(PeerStates, OnlyAHandshakeLeadsToAConnection) {
    EXPECT_EQ(states_that_lead_to(PeerState::connected),
              (std::set{PeerState::dialling, PeerState::accepting}));
    EXPECT_EQ(states_that_lead_to(PeerState::leaving), std::set{PeerState::connected});
}

TEST(PeerStates, AConnectionMustBeHungUpBeforeAnotherIsMade) {
    for (const PeerState up : {PeerState::connected, PeerState::leaving}) {
        for (const PeerEvent event : {PeerEvent::dial, PeerEvent::back_off, PeerEvent::accept})
            EXPECT_FALSE(next_state(up, event));
        EXPECT_EQ(next_state(up, PeerEvent::hang_up), PeerState::idle);
    }
}

TEST(PeerStates, NothingFollowsTheEnd) {
    for (const PeerEvent event : kEvents)
        EXPECT_EQ(next_state(PeerState::ended, event).value_or(PeerState::ended), PeerState::ended);
}

using PeerLife = Scripted;

Settings with_short_timeout() {
    Settings settings = Settings::defaults();
    settings.connect_timeout = std::chrono::seconds(8);
    return settings;
}

TEST(FullBacklog, OverTheNetworkIsNoSignOfLifeForAnExplicitConnect) {
    for (const bool is_local : {true, false}) {
        Domain domain({{.device = "shm"}}, with_short_timeout(), {});
        Worker worker(domain, false);
        fuzz::ScriptedLink& link = *fuzz::ScriptedLink::current;
        const auto endpoint = worker.open_endpoint(true);
        Peer& peer = add_only_peer(endpoint->peers, Address(AF_INET, {192, 0, 2, 1}, 7), {});
        dial(peer);
        const Device device{{.kind = LinkKind::shm, .is_local = is_local}};
        link.device = &device;
        peer.dialling.patience = Countdown(std::chrono::seconds(3));
        link.break_off(FI_EAGAIN);
        worker.progress();
        EXPECT_EQ(peer.dialling.patience.left() > std::chrono::seconds(3), is_local);
    }
}

TEST_F(PeerLife, TheFirstRequestDialsAndWaitsForTheLink) {
    EXPECT_EQ(peer.state(), PeerState::idle);
    inject(address, 5);
    EXPECT_EQ(peer.state(), PeerState::dialling);
    EXPECT_TRUE(link.last_frame().empty());
    come_up();
    EXPECT_EQ(peer.state(), PeerState::connected);
    EXPECT_EQ(last_said<wire::Envelope>().tag, 5U);
}

TEST_F(PeerLife, ARefusalBacksOffAndKeepsTheRequest) {
    inject(address, 5);
    break_off(FI_ECONNREFUSED);
    EXPECT_EQ(peer.state(), PeerState::backing_off);
    EXPECT_TRUE(queue.empty());
    continue_connecting(peer, peer.dialling.next_step);
    EXPECT_EQ(peer.state(), PeerState::dialling);
    come_up();
    EXPECT_EQ(last_said<wire::Envelope>().tag, 5U);
}

TEST_F(PeerLife, AFaultThatNoRetryCanMendFailsTheRequest) {
    inject(address, 5);
    break_off(FI_ENODEV);
    EXPECT_EQ(peer.state(), PeerState::idle);
    EXPECT_EQ(queue.take_error().code, FI_ENODEV);
}

TEST_F(PeerLife, APingShowsAStoppedServerOnlyIfItFindsTheBacklogFull) {
    fuzz::ScriptedLink ping;
    dial(peer);
    for (const int answer : {FI_ECONNREFUSED, FI_EAGAIN}) {
        peer.dialling.patience = Countdown(Duration(1));
        peer.dialling.ping.reset(&ping);
        ping.fault.code = answer;
        EXPECT_TRUE(end_probe(peer, ping));
        EXPECT_EQ(peer.dialling.patience.left() == domain.settings.connect_timeout, answer == FI_EAGAIN);
    }
}

TEST_F(PeerLife, AViolationEndsTheConnection) {
    connect();
    hear(wire::Header{wire::Type::disconnect, 0, uint16_t(wire::Disconnect::agree)});
    EXPECT_EQ(peer.state(), PeerState::idle);
    EXPECT_EQ(peers.counts.peers_lost, 1U);
}

TEST_F(PeerLife, ARemovedPeerIsAskedAndLeavesOnceItAgrees) {
    connect();
    addresses->remove(address);
    peers.on_address_removed(own_name, address);
    progress();
    EXPECT_EQ(last_said<wire::Header>().detail, uint16_t(wire::Disconnect::ask));
    EXPECT_EQ(peer.state(), PeerState::connected);

    hear(wire::Header{wire::Type::disconnect, 0, uint16_t(wire::Disconnect::agree)});
    EXPECT_EQ(peer.state(), PeerState::leaving);
    EXPECT_EQ(last_said<wire::Header>().detail, uint16_t(wire::Disconnect::leave));
    continue_leaving(peer, now());
    EXPECT_EQ(peer.state(), PeerState::idle);
    EXPECT_EQ(peers.counts.peers_lost, 0U);
}

} // namespace
} // namespace ibx
