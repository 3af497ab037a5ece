// Jobs with far more peers than queue pairs. Every endpoint has a domain of its own, as a rank has.
#include "simulation/allocations.h"
#include "simulation/stage.h"

namespace ibx::simulation {
namespace {

constexpr int kAdapters = 8;
constexpr Span kLongestJob = 2min;

// The harness's waits poll every queue for each call, which a job of this size cannot afford.
class LargeJob {
public:
    explicit LargeJob(size_t count) {
        allow_all_descriptors();
        while (ranks.size() < count) ranks.emplace_back(on_adapter(ranks.size() % kAdapters)).pause();
    }

    // Reads up to `most` of the rank's completions, which must be successes, and says how many there were.
    size_t read(size_t rank, size_t most = SIZE_MAX) {
        size_t count = 0;
        for (std::optional<Completion> entry; count < most && (entry = read_entry(ranks[rank].cq.get()));
             ++count)
            if (entry->err != 0) fail(std::string("an operation failed: ") + fi_strerror(entry->err));
        return count;
    }

    // Calls `round`, and lets that much time pass after each call, until it says that the job is done.
    static void run(Span step, const std::function<bool()>& round) {
        for (const Span end = elapsed() + kLongestJob; !round(); pass(step)) {
            if (elapsed() > end) throw Stalled();
        }
    }

    [[nodiscard]] uint64_t sum_of(const char* statistic) const {
        uint64_t sum = 0;
        for (const Node& rank : ranks) sum += rank.statistic(statistic);
        return sum;
    }

    std::deque<Node> ranks;
};

// Most messages are short. Some take several datagrams, and the one to the next rank goes by rendezvous.
size_t message_size(size_t from, size_t to) {
    return to == from + 1 ? 100 * kKiB : (from + to) % 64 == 0 ? 3 * kKiB : 24;
}

TEST(AllToAll, FinishesOnAdaptersThatAllowEachRank32QueuePairs) {
    constexpr size_t kQueuePairs = 32;
    const size_t count = on_iwarp() ? (long_run() ? 128 : 40) : long_run() ? 1024 : 64;
    sim::Config config{.adapters = kAdapters, .ports = std::vector(kAdapters, sim::PortShape{.mtu = 512})};
    config.limits.queue_pairs_per_context = kQueuePairs;
    const Stage stage(config);
    std::vector<Bytes> sent(count * count), received(count * count);
    LargeJob job(count);

    std::vector<Address> names;
    for (const Node& rank : job.ranks) names.push_back(rank.name());
    for (size_t self = 0; self < count; ++self) {
        Node& rank = job.ranks[self];
        for (const Address& name : names) rank.insert(name);
        for (size_t other = 0; other < count; ++other) {
            Bytes& buffer = received[other * count + self] = blank(message_size(other, self));
            check(fi_trecv(rank.ep(), buffer.data(), buffer.size(), nullptr, other, 0, 0, nullptr));
        }
    }
    for (size_t self = 0; self < count; ++self) {
        for (size_t other = 0; other < count; ++other) {
            const size_t pair = self * count + other;
            const Bytes& message = sent[pair] = pattern(message_size(self, other), pair);
            check(fi_tsend(job.ranks[self].ep(), message.data(), message.size(), nullptr, other, 0, nullptr));
        }
    }
    size_t completions = 0, most_queue_pairs = 0;
    LargeJob::run(1ms, [&] {
        for (size_t self = 0; self < count; ++self) completions += job.read(self);
        most_queue_pairs = std::max(most_queue_pairs, sim::live_objects().queue_pairs);
        return completions == 2 * count * count;
    });
    std::printf(
        "%zu ranks took %ld ms of virtual time and at most %zu queue pairs; the process holds %zu MiB\n",
        count, long(elapsed() / 1ms), most_queue_pairs, footprint().resident_bytes / kMiB);
    EXPECT_TRUE(received == sent);
    EXPECT_LE(most_queue_pairs, count * kQueuePairs);
    EXPECT_EQ(job.sum_of("peers_lost"), 0U);
    EXPECT_EQ(job.sum_of("datagram_frames") > 0, !on_iwarp());
}

// All senders start at one instant, and run as fast as their windows allow. The receiver takes one message in
// each microsecond.
TEST(Incast, ResendsLessThanOneDatagramInTwenty) {
    if (on_iwarp()) GTEST_SKIP() << "iWARP has no datagrams";
    constexpr size_t kBurst = 100, kSize = kKiB, kReadEachRound = 100;
    const size_t senders = long_run() ? 1000 : 100;
    Stage stage({.adapters = kAdapters, .ports = std::vector(kAdapters, sim::PortShape{.mtu = 2048})});
    stage.set("FI_IBX_MAX_CONNECTIONS", "0");
    const size_t total = senders * kBurst;
    Bytes sent(total * kSize), received = blank(total * kSize);
    LargeJob job(senders + 1);
    Node& receiver = job.ranks[senders];
    for (size_t self = 0; self < senders; ++self) job.ranks[self].insert(receiver.name());

    // The first burst has to connect, and the second finds every connection up.
    for (const char* burst : {"first", "second"}) {
        const uint64_t resends_before = job.sum_of("datagram_resends");
        const uint64_t dropped_before = sim::counters().datagrams_without_receive;
        fill(sent, burst[0]);
        // A sender's messages have one tag, so they land in the right places only if they keep their order.
        for (size_t index = 0; index < total; ++index)
            check(fi_trecv(receiver.ep(), &received[index * kSize], kSize, nullptr, FI_ADDR_UNSPEC,
                           index / kBurst, 0, nullptr));
        std::vector<size_t> posted(senders);
        size_t completions = 0;
        LargeJob::run(kReadEachRound * 1us, [&] {
            for (size_t self = 0; self < senders; ++self) {
                for (size_t& next = posted[self]; next < kBurst; ++next) {
                    const long result = fi_tsend(job.ranks[self].ep(), &sent[(self * kBurst + next) * kSize],
                                                 kSize, nullptr, 0, self, nullptr);
                    if (result == -FI_EAGAIN) break;
                    check(result);
                }
                completions += job.read(self);
            }
            completions += job.read(senders, kReadEachRound);
            return completions == 2 * total;
        });
        const uint64_t resends = job.sum_of("datagram_resends") - resends_before;
        std::printf(
            "%s burst of %zu messages from %zu senders: %lu datagrams resent, and %lu found no receive\n",
            burst, total, senders, resends, sim::counters().datagrams_without_receive - dropped_before);
        EXPECT_TRUE(received == sent);
        EXPECT_LT(resends, total / 20);
    }
    EXPECT_GE(job.sum_of("datagram_frames"), 2 * total);
}

} // namespace
} // namespace ibx::simulation
