#include "simulation/cluster.h"

#include <algorithm>

#include "simulation/invariants.h"
#include "simulation/outages.h"

namespace ibx::simulation {
namespace {

constexpr size_t kRounds = 4;
constexpr size_t kActionsPerRound = 400;
constexpr size_t kReceivesWhileDraining = 3;
// Far below the keepalive period, whose sweep would get a stalled connection going again.
constexpr Span kCalmRoundLimit = 200ms;
constexpr Span kLossyRoundLimit = 900ms; // a last datagram that is lost takes a few ticks to find
// What an earlier fault did to a dormant peer shows only when that is next used.
constexpr Span kSilenceOfDatagrams = 1100ms;
constexpr Span kFaultyRoundLimit = 2 * (kTooLongAnOutage + kConnectTimeout);

enum class Round {
    calm,
    survivable, // nothing may fail, except for a one-sided write whose fate the adapter cannot tell
    harsh,      // with restarts, failed calls and outages that are too long
};

Hosts hosts_for(Dice& dice) {
    std::vector<size_t> port_counts(2 + dice.below(5));
    const size_t fewest = dice.pick({1, 1, 2});
    const size_t most = std::max(fewest, dice.pick<size_t>({1, 2, 3, 3}));
    for (size_t& count : port_counts) count = fewest + dice.below(most - fewest + 1);
    return {port_counts, dice.pick({Wiring::one_subnet, Wiring::separate_rails})};
}

sim::Config adapters_for(uint64_t seed, Dice& dice) {
    sim::Config config{.personality = seed % 2 ? sim::Personality::infiniband : sim::Personality::iwarp,
                       .stepped = true,
                       .seed = seed,
                       .longest_delay = dice.pick({0U, 20U, 200U}),
                       .retry_stretch = dice.pick({0U, 0U, 1U, 2U}),
                       .reports_psn = !dice.one_in(5)};
    if (dice.one_in(4)) config.limits.message_bytes = 16 * kKiB;
    if (dice.one_in(4)) config.limits.inline_bytes = 0;
    if (dice.one_in(4)) config.limits.read_depth = 1;
    // So few that the connections of a domain compete for them.
    if (dice.one_in(4)) config.limits.completion_entries = 511;
    config.limits.datagrams = !dice.one_in(6);
    const double chance = dice.pick({0.0, 0.01, 0.05});
    config.datagram_faults = {.loss = chance, .duplication = chance, .reordering = chance};
    config.ports.assign(1 + dice.below(3), {.mtu = dice.pick({1024U, 4096U})});
    return config;
}

// What some seeds add to their RMA. It has dice of its own, so that the other seeds play as they did.
struct RmaExtras {
    explicit RmaExtras(uint64_t seed) : dice(~seed), are_on(seed % 8 >= 3 && seed % 8 <= 5) {}

    Dice dice;
    const bool are_on; // writes with CQ data, and regions that give their key to another
    const bool counts_writes = are_on && dice.one_in(2);
    const bool orders_writes = are_on && dice.one_in(3);
};

class Cluster {
public:
    explicit Cluster(uint64_t seed)
        : dice_(seed),
          extras_(seed),
          hosts_(hosts_for(dice_)),
          config_(hosts_.configure(adapters_for(seed, dice_))),
          stage_(config_) {
        sim::on_frame([this](sim::Frame& frame) {
            for (const uint64_t value : {size_t{frame.from}, size_t{frame.to}, frame.bytes.size()})
                mix(digest_, value);
        });
        sim::on_datagram([this](sim::Frame& packet) {
            for (const uint64_t value : {size_t{packet.from}, size_t{packet.to}, packet.bytes.size()})
                mix(digest_, value);
            return true;
        });
        stage_.set("FI_IBX_CREDITS", std::to_string(window_));
        stage_.set("FI_IBX_RECEIVE_BUFFERS", dice_.pick({"auto", "auto", "strict"}));
        stage_.set("FI_IBX_UNEXPECTED_BYTES", dice_.pick({"256MiB", "16k"}));
        stage_.set("FI_IBX_UNEXPECTED_MESSAGES", dice_.pick({"1M", "1M", "8"}));
        stage_.set("FI_IBX_EAGER_LIMIT", dice_.pick({"auto", "0", "40k"}));
        stage_.set("FI_IBX_RENDEZVOUS", dice_.pick({"read", "read", "write", "copy"}));
        stage_.set("FI_IBX_MAX_CONNECTIONS", bound_);
        for (size_t index = 0; index < hosts_.size(); ++index) {
            const Options options{.mr_mode = keys_,
                                  .order = FI_ORDER_SAS | (extras_.orders_writes ? FI_ORDER_WAW : 0),
                                  .tx_size = dice_.pick<size_t>({0, 4}),
                                  .wait = dice_.pick({FI_WAIT_NONE, FI_WAIT_FD}),
                                  .counted = extras_.counts_writes ? FI_REMOTE_WRITE : 0};
            members_.emplace_back(index, hosts_, dice_.pick({"auto", "auto", "3"}), options, ledger_,
                                  digest_);
        }
    }

    Summary run() try {
        for (size_t round = 0; round < kRounds; ++round) {
            round_ = round + 1 < kRounds
                         ? dice_.pick({Round::calm, Round::survivable, Round::survivable, Round::harsh})
                         : Round::calm;
            play_round();
        }
        return {digest_, ledger_.size(), faults_};
    } catch (const std::runtime_error& error) {
        std::string state;
        for (const Member& member : members_) state += "\n" + member.dump();
        throw std::runtime_error(error.what() + (" at " + std::to_string(elapsed() / 1us) + " us") + state);
    }

private:
    size_t any_index() { return dice_.below(members_.size()); }
    Member& any_member() { return members_[any_index()]; }
    bool is_bounded() const { return bound_ != std::string_view("auto"); }
    bool on_iwarp() const { return config_.personality == sim::Personality::iwarp; }

    size_t any_size() {
        if (dice_.one_in(30)) return kSmallestStriped + dice_.below(kLargestMessage - kSmallestStriped);
        return dice_.below(dice_.pick<size_t>({64, 64, 1100, 20 * kKiB, 96 * kKiB}));
    }

    void play_round() {
        if (dice_.one_in(3)) start_a_parting();
        const bool all_connected = round_ == Round::survivable && dice_.one_in(2);
        if (all_connected) connect_all();
        Outages outages(hosts_, dice_, all_connected);
        for (size_t action = 0; action < kActionsPerRound; ++action) {
            if (round_ == Round::harsh && dice_.one_in(kActionsPerRound / 3)) strike();
            if (round_ == Round::survivable && dice_.one_in(kActionsPerRound / 4)) shake(outages);
            if (dice_.one_in(40)) outages.end_a_brief_one();
            act_and_check();
        }
        outages.end_the_brief_ones();
        if (round_ == Round::harsh) mend();
        drain();
        come_to_rest();
        check_credits();
        for (size_t index = 0; index < members_.size(); ++index) {
            const auto [least, most] = ledger_.additions(index);
            const uint64_t counter = members_[index].counter();
            require(least <= counter && counter <= most, "each atomic addition is applied once");
            if (extras_.counts_writes) check_counted_writes(index);
        }
        ledger_.end_round();
        shaken_ = false;
    }

    void check_counted_writes(size_t index) {
        const auto [least, most] = ledger_.writes_to(index);
        const uint64_t counted = members_[index].take_counted_writes();
        require(ledger_.any_excuse() || (least <= counted && counted <= most), "each write is counted once");
    }

    // Peers may use what they have learned of the old region before they hear of this.
    void move_a_region() {
        const size_t index = extras_.dice.below(members_.size());
        if (!shaken_ && !ledger_.uses_region_of(index)) members_[index].move_region();
    }

    // In one seed in three it gets some way before the peer is back, and the round's faults meet the rest.
    void start_a_parting() {
        Member& member = any_member();
        const size_t peer = any_index();
        member.remove(peer);
        const bool lingers = config_.seed % 3 == 1;
        for (size_t steps = lingers ? dice_.below(60) : 0; steps > 0; --steps)
            let_something_run(dice_.below(70));
        member.insert(peer);
    }

    void connect_all() {
        drain(); // lets a peer that was removed and inserted again part first
        pass(30ms);
        for (Member& member : members_) {
            for (size_t peer = 0; peer < members_.size(); ++peer)
                member.send(peer, 0, FI_DELIVERY_COMPLETE, 1);
        }
        drain();
    }

    void act_and_check() {
        if (extras_.are_on && keys_ == kApplicationKeys && extras_.dice.one_in(10)) move_a_region();
        act();
        ledger_.watch_writes();
        check_all_invariants();
        if (!shaken_) check_tails();
    }

    void act() {
        const size_t roll = dice_.below(100);
        if (roll < 20) return post();
        if (roll == 20) return cancel_a_receive();
        if (roll < 30)
            return any_member().receive(dice_.one_in(3) ? any_index() : kAnyMember, receive_size());
        let_something_run(roll - 30);
    }

    void let_something_run(size_t roll_of_70) {
        if (roll_of_70 < 25) return void(any_member().collect());
        if (roll_of_70 < 35) return void(serve());
        if (roll_of_70 < 40) return skip_ahead(dice_.pick<Span>({10us, 1ms, 10ms}));
        for (size_t steps = dice_.below(20); steps > 0 && sim::step();) --steps;
    }

    void cancel_a_receive() {
        const size_t index = any_index();
        const auto receives = ledger_.open_receives(index);
        if (!receives.empty()) members_[index].cancel(*receives[dice_.below(receives.size())]);
    }

    size_t receive_size() { return dice_.one_in(10) ? any_size() : kLargestMessage; }

    // Now and then a burst, to use up credits and send slots.
    void post() {
        Member& member = any_member();
        const size_t peer = any_index();
        const size_t kind = dice_.below(10);
        const bool burst = dice_.one_in(40);
        for (size_t left = burst ? dice_.below(80) : 1; left > 0; --left) {
            const uint64_t flags =
                dice_.pick<uint64_t>({0, FI_INJECT, FI_TRANSMIT_COMPLETE, FI_DELIVERY_COMPLETE, FI_FENCE});
            const size_t size =
                flags == FI_INJECT || burst ? dice_.below(dice_.pick({16, 1025})) : any_size();
            if (kind < 5) member.send(peer, size, flags, 1 + dice_.below(8));
            if (kind == 5) member.send(peer, size, FI_MATCH_COMPLETE, 1);
            const uint64_t data = extras_.are_on && extras_.dice.one_in(4) ? FI_REMOTE_CQ_DATA : 0;
            if (kind == 6 || kind == 7) member.write(members_[peer], size, flags | data);
            if (kind == 8) member.read(members_[peer], size);
            if (kind == 9) member.add(members_[peer]);
        }
    }

    // One fault, or several in a row, so that the later ones strike the resume from the earlier.
    void shake(Outages& outages) {
        shaken_ = true;
        size_t victim = any_index();
        for (size_t left = dice_.pick({1, 1, 2, 4}); left > 0; --left) {
            ++faults_;
            const bool hides_psn = on_iwarp() || !config_.reports_psn;
            // Where no PSN can be had, only a key with the adapter's inside makes a write one-sided.
            const bool doubts_all = hides_psn && keys_ == kProviderKeys && !extras_.counts_writes;
            if ((outages.strike(victim) && !hides_psn) || doubts_all)
                ledger_.doubt_writes(kAnyMember, victim);
            if (doubts_all) ledger_.doubt_writes(victim, kAnyMember);
            if (dice_.one_in(4)) outages.wait();
            if (dice_.one_in(3)) outages.end_a_brief_one();
            for (size_t actions = dice_.below(30); actions > 0; --actions) {
                if (dice_.one_in(2)) members_[victim].collect();
                act_and_check();
            }
            if (dice_.one_in(3)) victim = any_index();
        }
    }

    void set_cables(size_t host, bool connected) {
        for (const int adapter : hosts_.adapters_of(host)) sim::set_cable(adapter, connected);
    }

    void strike() {
        ++faults_;
        shaken_ = true;
        const size_t victim = any_index();
        switch (dice_.below(7)) {
            case 0:
                return restart(victim, false);
            case 1:
                return restart(victim, true);
            case 2:
                ledger_.excuse(victim, kAnyMember);
                set_cables(victim, false);
                return pass(dice_.pick<Span>({0s, 50ms, kPeerTimeout, kTooLongAnOutage}));
            case 3:
                ledger_.excuse(victim, kAnyMember);
                for (const int adapter : hosts_.adapters_of(victim)) sim::set_port(adapter, false);
                return;
            case 4:
                ledger_.excuse(kAnyMember, kAnyMember);
                return sim::fail_call(
                    1 + dice_.below(5),
                    dice_.pick({"ibv_post_send", "ibv_post_recv", "ibv_post_srq_recv", "ibv_reg_mr",
                                "rdma_migrate_id", "rdma_create_qp", "rdma_connect", "rdma_accept"}));
            case 5:
                ledger_.excuse(victim, kAnyMember);
                for (const int adapter : hosts_.adapters_of(victim)) sim::remove_adapter(adapter);
                return pass(dice_.pick<Span>({0s, kTooLongAnOutage}));
            default:
                return fail_a_queue_pair();
        }
    }

    // A crash is a close that nobody hears of.
    void restart(size_t victim, bool crash) {
        ledger_.excuse(victim, kAnyMember);
        if (crash) set_cables(victim, false);
        members_[victim].stop();
        pass(dice_.pick<Span>({0s, 1s}));
        for (const int adapter : hosts_.adapters_of(victim)) repair(adapter);
        sim::fail_call(0);
        members_[victim].start();
    }

    void fail_a_queue_pair() {
        const auto pairs = sim::queue_pairs();
        if (pairs.empty()) return;
        const sim::QueuePairInfo& victim = pairs[dice_.below(pairs.size())];
        const auto peer = std::ranges::find(pairs, victim.peer, &sim::QueuePairInfo::number);
        ledger_.excuse(hosts_.host_of(victim.adapter),
                       peer == pairs.end() ? kAnyMember : hosts_.host_of(peer->adapter));
        sim::fail_queue_pair(victim.number);
    }

    void mend() {
        if (!shaken_) return;
        sim::fail_call(0);
        for (int adapter = 0; adapter < config_.adapters; ++adapter) repair(adapter);
    }

    // Everything that can happen without time passing, with so many receives kept posted.
    void settle(size_t receives = kReceivesWhileDraining) {
        for (int quiet_passes = 0; quiet_passes < 3; ++quiet_passes) {
            bool busy = run_pending();
            for (size_t index = 0; index < members_.size(); ++index) {
                for (size_t open = ledger_.undirected_receives(index); open < receives; ++open)
                    members_[index].receive(kAnyMember, kLargestMessage);
                busy |= members_[index].collect();
            }
            ledger_.watch_writes();
            check_all_invariants();
            if (busy) quiet_passes = -1;
        }
    }

    Span calm_limit() const {
        if (!is_bounded()) return kCalmRoundLimit;
        const Span limit = config_.datagram_faults.loss > 0 ? kLossyRoundLimit : kCalmRoundLimit;
        return faults_ > 0 ? limit + kSilenceOfDatagrams : limit;
    }

    void drain() {
        const Span deadline = elapsed() + (shaken_ ? kFaultyRoundLimit : calm_limit());
        const Span stride = shaken_ ? 500ms : 5ms;
        for (settle(); !ledger_.unfinished().empty(); settle()) {
            if (elapsed() >= deadline) fail("no progress: " + ledger_.unfinished());
            pass(stride);
        }
    }

    // Connections that are dead on one side only are found out, so that the next round has no excuse.
    void come_to_rest() {
        if (round_ == Round::survivable) mend();
        if (shaken_) pass(kTooLongAnOutage + kConnectTimeout);
        settle();
        for (size_t index = 0; index < members_.size(); ++index) {
            for (Record* receive : ledger_.open_receives(index)) members_[index].cancel(*receive);
            members_[index].collect();
        }
        pass(ledger_.any_excuse() ? kConnectTimeout + 1s : 30ms);
        settle(0);
    }

    static void check_tails() {
        for (const sim::QueuePairInfo& pair : sim::queue_pairs()) {
            require(pair.datagram || !pair.ready || pair.unsignalled_tail == 0,
                    "only an inline request ends a doorbell unsignalled");
        }
    }

    // At rest, each credit is with the sender, owed to it, or in one of a few buffers that wait to be posted.
    void check_credits() const {
        std::map<uint64_t, std::string> connections;
        for (const Member& member : members_) {
            for (const std::string& line : connections_of(member.node()))
                connections[field(line, "queue_pair")] = line;
        }
        for (const sim::QueuePairInfo& pair : sim::queue_pairs()) {
            if (pair.datagram) continue;
            // Past the bound, connections come and go for as long as any peer is watched.
            const bool is_whole = connections.contains(pair.number) && connections.contains(pair.peer);
            if (!is_whole && is_bounded()) continue;
            require(is_whole, "no connection is half open");
            const std::string& receiver = connections[pair.number];
            const uint64_t accounted = field(connections[pair.peer], "credits") + field(receiver, "owed");
            const uint64_t slack =
                receiver.find("strict") == std::string::npos ? 0 : std::max<size_t>(window_ / 4, 1) - 1;
            require(accounted <= window_ && accounted + slack >= window_, "credits add up to the window");
        }
    }

    Dice dice_;
    RmaExtras extras_;
    Hosts hosts_;
    sim::Config config_;
    size_t window_ = dice_.pick<size_t>({2, 3, 8, 32});
    int keys_ = dice_.pick({kProviderKeys, kApplicationKeys});
    const char* bound_ = dice_.pick({"auto", "auto", "0", "1", "2"});
    Round round_ = Round::calm;
    bool shaken_ = false; // a fault has struck in this round
    uint64_t digest_ = 0;
    size_t faults_ = 0;
    Stage stage_;
    Ledger ledger_{keys_ != kProviderKeys || extras_.are_on, extras_.orders_writes};
    std::deque<Member> members_;
};

} // namespace

Summary simulate(uint64_t seed) { return Cluster(seed).run(); }

} // namespace ibx::simulation
