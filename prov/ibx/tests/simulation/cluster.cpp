#include "simulation/cluster.h"

#include <algorithm>

#include "simulation/invariants.h"

namespace ibx::simulation {
namespace {

constexpr size_t kRounds = 4;
constexpr size_t kActionsPerRound = 400;
constexpr size_t kReceivesWhileDraining = 3;
// Far below the keepalive period, whose sweep would get a stalled connection going again.
constexpr Span kCalmRoundLimit = 200ms;
constexpr Span kFaultyRoundLimit = 2 * (kPeerTimeout + kConnectTimeout);

sim::Config adapters_for(uint64_t seed, Dice& dice) {
    sim::Config config{.personality = seed % 2 ? sim::Personality::infiniband : sim::Personality::iwarp,
                       .adapters = int(2 + dice.below(5)),
                       .stepped = true,
                       .seed = seed,
                       .longest_delay = dice.pick({0U, 20U, 200U})};
    if (dice.one_in(4)) config.limits.message_bytes = 16 * kKiB;
    if (dice.one_in(4)) config.limits.inline_bytes = 0;
    if (dice.one_in(4)) config.limits.read_depth = 1;
    // So few that the connections of a domain compete for them.
    if (dice.one_in(4)) config.limits.completion_entries = 511;
    return config;
}

class Cluster {
public:
    explicit Cluster(uint64_t seed) : dice_(seed), config_(adapters_for(seed, dice_)), stage_(config_) {
        sim::on_frame([this](sim::Frame& frame) {
            for (const uint64_t value : {size_t{frame.from}, size_t{frame.to}, frame.bytes.size()})
                mix(digest_, value);
        });
        stage_.set("FI_IBX_CREDITS", std::to_string(window_));
        stage_.set("FI_IBX_RECEIVE_BUFFERS", dice_.pick({"auto", "auto", "strict"}));
        stage_.set("FI_IBX_UNEXPECTED_BYTES", dice_.pick({"256MiB", "16k"}));
        stage_.set("FI_IBX_UNEXPECTED_MESSAGES", dice_.pick({"1M", "1M", "8"}));
        stage_.set("FI_IBX_EAGER_LIMIT", dice_.pick({"auto", "0", "40k"}));
        stage_.set("FI_IBX_RENDEZVOUS", dice_.pick({"read", "read", "write", "copy"}));
        const int keys = dice_.pick({kProviderKeys, kApplicationKeys});
        for (int index = 0; index < config_.adapters; ++index) {
            const Options options{.mr_mode = keys,
                                  .tx_size = dice_.pick<size_t>({0, 4}),
                                  .wait = dice_.pick({FI_WAIT_NONE, FI_WAIT_FD})};
            members_.emplace_back(index, config_.adapters, options, ledger_, digest_);
        }
    }

    Summary run() try {
        for (size_t round = 0; round < kRounds; ++round) play_round(round + 1 < kRounds && dice_.one_in(2));
        return {digest_, ledger_.size(), faults_};
    } catch (const std::runtime_error& error) {
        std::string state;
        for (const Member& member : members_) state += "\n" + member.dump();
        throw std::runtime_error(error.what() + (" at " + std::to_string(elapsed() / 1us) + " us") + state);
    }

private:
    size_t any_index() { return dice_.below(members_.size()); }
    Member& any_member() { return members_[any_index()]; }
    size_t any_size() { return dice_.below(dice_.pick<size_t>({64, 64, 1100, 20 * kKiB, kLargestMessage})); }

    void play_round(bool with_faults) {
        if (dice_.one_in(3)) any_member().reinsert(any_index());
        for (size_t action = 0; action < kActionsPerRound; ++action) {
            if (with_faults && dice_.one_in(kActionsPerRound / 3)) {
                strike();
            } else {
                act();
            }
            check_all_invariants();
            if (!ledger_.any_excuse()) check_tails();
        }
        mend();
        drain();
        check_credits();
        for (size_t index = 0; index < members_.size(); ++index) {
            const auto [least, most] = ledger_.additions(index);
            const uint64_t counter = members_[index].counter();
            require(least <= counter && counter <= most, "each atomic addition is applied once");
        }
        ledger_.end_round();
    }

    void act() {
        const size_t roll = dice_.below(100);
        if (roll < 20) return post();
        if (roll == 20) return cancel_a_receive();
        if (roll < 30)
            return any_member().receive(dice_.one_in(3) ? any_index() : kAnyMember, receive_size());
        if (roll < 55) return void(any_member().collect());
        if (roll < 65) return void(serve());
        if (roll < 70) return skip_ahead(dice_.pick<Span>({10us, 1ms, 10ms}));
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
            if (kind == 6 || kind == 7) member.write(members_[peer], size, flags);
            if (kind == 8) member.read(members_[peer], size);
            if (kind == 9) member.add(members_[peer]);
        }
    }

    void strike() {
        ++faults_;
        const size_t victim = any_index();
        switch (dice_.below(6)) {
            case 0:
                return restart(victim, false);
            case 1:
                return restart(victim, true);
            case 2:
                ledger_.excuse(victim, kAnyMember);
                sim::set_cable(victim, false);
                return pass(dice_.pick<Span>({0s, 50ms, kPeerTimeout}));
            case 3:
                ledger_.excuse(victim, kAnyMember);
                return sim::set_port(victim, false);
            case 4:
                ledger_.excuse(kAnyMember, kAnyMember);
                return sim::fail_call(
                    1 + dice_.below(5),
                    dice_.pick({"ibv_post_send", "ibv_post_recv", "ibv_post_srq_recv", "ibv_reg_mr",
                                "rdma_migrate_id", "rdma_create_qp", "rdma_connect", "rdma_accept"}));
            default:
                return fail_a_queue_pair();
        }
    }

    // A crash is a close that nobody hears of.
    void restart(size_t victim, bool crash) {
        ledger_.excuse(victim, kAnyMember);
        if (crash) sim::set_cable(victim, false);
        members_[victim].stop();
        pass(dice_.pick<Span>({0s, 1s}));
        sim::set_cable(victim, true);
        sim::set_port(victim, true);
        sim::fail_call(0);
        members_[victim].start();
    }

    void fail_a_queue_pair() {
        const auto pairs = sim::queue_pairs();
        if (pairs.empty()) return;
        const sim::QueuePairInfo& victim = pairs[dice_.below(pairs.size())];
        const auto peer = std::ranges::find(pairs, victim.peer, &sim::QueuePairInfo::number);
        ledger_.excuse(victim.adapter, peer == pairs.end() ? kAnyMember : peer->adapter);
        sim::fail_queue_pair(victim.number);
    }

    void mend() {
        if (!ledger_.any_excuse()) return;
        sim::fail_call(0);
        for (int adapter = 0; adapter < config_.adapters; ++adapter) {
            sim::set_cable(adapter, true);
            sim::set_port(adapter, true);
        }
    }

    // Everything that can happen without time passing, with receives kept posted.
    void settle() {
        for (int quiet_passes = 0; quiet_passes < 3; ++quiet_passes) {
            bool busy = run_pending();
            for (size_t index = 0; index < members_.size(); ++index) {
                for (size_t open = ledger_.undirected_receives(index); open < kReceivesWhileDraining;
                     ++open) {
                    members_[index].receive(kAnyMember, kLargestMessage);
                }
                busy |= members_[index].collect();
            }
            check_all_invariants();
            if (busy) quiet_passes = -1;
        }
    }

    void drain() {
        const Span deadline = elapsed() + (ledger_.any_excuse() ? kFaultyRoundLimit : kCalmRoundLimit);
        const Span stride = ledger_.any_excuse() ? 500ms : 5ms;
        for (settle(); !ledger_.unfinished().empty(); settle()) {
            if (elapsed() >= deadline) fail("no progress: " + ledger_.unfinished());
            pass(stride);
        }
        // Connections that are dead on one side only are found out, so that the next round has no excuse.
        if (ledger_.any_excuse()) pass(kPeerTimeout + kConnectTimeout);
        settle();
        for (size_t index = 0; index < members_.size(); ++index) {
            for (Record* receive : ledger_.open_receives(index)) members_[index].cancel(*receive);
            members_[index].collect();
        }
        pass(ledger_.any_excuse() ? kConnectTimeout + 1s : 30ms);
    }

    static void check_tails() {
        for (const sim::QueuePairInfo& pair : sim::queue_pairs()) {
            require(!pair.ready || pair.unsignalled_tail == 0,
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
            require(connections.contains(pair.number) && connections.contains(pair.peer),
                    "no connection is half open");
            const std::string& receiver = connections[pair.number];
            const uint64_t accounted = field(connections[pair.peer], "credits") + field(receiver, "owed");
            const uint64_t slack =
                receiver.find("strict") == std::string::npos ? 0 : std::max<size_t>(window_ / 4, 1) - 1;
            require(accounted <= window_ && accounted + slack >= window_, "credits add up to the window");
        }
    }

    Dice dice_;
    sim::Config config_;
    size_t window_ = dice_.pick<size_t>({2, 3, 8, 32});
    uint64_t digest_ = 0;
    size_t faults_ = 0;
    Stage stage_;
    Ledger ledger_;
    std::deque<Member> members_;
};

} // namespace

Summary simulate(uint64_t seed) { return Cluster(seed).run(); }

} // namespace ibx::simulation
