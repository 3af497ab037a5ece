// Processes on an overloaded host, which get the processor seldom and briefly. No round trip fits in a turn.
#include <algorithm>

#include "simulation/dice.h"
#include "simulation/hosts.h"
#include "simulation/stopping.h"

namespace ibx::simulation {
namespace {

constexpr size_t kRanks = 3;
constexpr uint64_t kExchanges = 3;
constexpr Span kTurn = 70ms; // the service thread comes back to a domain that was stopped within that

// One process of an all-to-all.
struct Rank {
    void take_turn() {
        stopped.reset();
        pass(kTurn);
        std::erase_if(open, [&](Operation operation) {
            if (!node.has_finished(operation)) return false;
            node.finish(operation);
            return true;
        });
        if (open.empty() && round < kExchanges) start_round();
        stopped = stop_domain(number);
    }
    void start_round() {
        for (size_t peer = 0; peer < kRanks; ++peer) {
            if (peer == number) continue;
            open.push_back(node.receive({}, round * kRanks + peer));
            open.push_back(node.send(peer, {}, round * kRanks + number));
        }
        ++round;
    }
    [[nodiscard]] bool is_done() const { return open.empty() && round == kExchanges; }

    size_t number = 0;
    Span pause{}; // between turns, on average
    Span next_turn{};
    Node node;
    std::vector<Operation> open;
    uint64_t round = 0;
    std::shared_ptr<void> stopped;
};

void run_starved_job(uint64_t seed, const char* bound, bool rdma_cm) {
    Dice dice(seed);
    sim::Config config{.adapters = kRanks, .seed = seed};
    config.ports.assign(kRanks, {.ethernet = !rdma_cm});
    config.rdma_cm = rdma_cm;
    Stage stage(config);
    stage.set("FI_IBX_MAX_CONNECTIONS", bound);
    const auto timeout = dice.pick<Span>({5s, 30s});
    stage.set("FI_IBX_PEER_TIMEOUT", std::to_string(timeout / 1s));
    stage.set("FI_IBX_CONNECT_TIMEOUT", "30s");
    const LogCapture log;
    std::deque<Rank> ranks;
    for (size_t number = 0; number < kRanks; ++number) {
        const OnHost host({int(number)});
        Rank& rank = ranks.emplace_back();
        rank.number = number;
        rank.pause = std::min(dice.pick<Span>({0s, 300ms, 700ms, 1500ms, 4s}), timeout / 6);
    }
    for (Rank& rank : ranks) {
        for (const Rank& peer : ranks) rank.node.insert(peer.node.name());
        rank.node.pause();
    }
    for (Rank& rank : ranks) rank.stopped = stop_domain(rank.number);

    std::string failure;
    try {
        while (!std::ranges::all_of(ranks, &Rank::is_done)) {
            require(elapsed() < 10min, "the job ends");
            Rank& rank = *std::ranges::min_element(ranks, {}, &Rank::next_turn);
            pass(std::max(rank.next_turn - elapsed(), Span{}));
            rank.take_turn();
            rank.next_turn = elapsed() + rank.pause * int(50 + dice.below(100)) / 100;
        }
    } catch (const std::exception& caught) {
        failure = caught.what();
    }
    for (Rank& rank : ranks) rank.stopped.reset();
    for (Rank& rank : ranks) EXPECT_EQ(rank.node.pending(), 0U);
    EXPECT_EQ(failure, "") << log.text();
}

TEST(StarvedRanks, LoseNothingAndGetOn) {
    const uint64_t first = number_from("IBX_FIRST_SEED", 1);
    for (uint64_t seed = first; seed < first + number_from("IBX_SEEDS", 12); ++seed) {
        for (const char* bound : {"0", "1", "auto"}) {
            for (const bool rdma_cm : {true, false}) {
                if (!rdma_cm && on_iwarp()) continue;
                set_watchdog(3 * kPatience);
                SCOPED_TRACE(testing::Message()
                             << "seed " << seed << ", bound " << bound << ", rdma_cm " << rdma_cm);
                run_starved_job(seed, bound, rdma_cm);
            }
        }
    }
}

} // namespace
} // namespace ibx::simulation
