#include <sys/mman.h>
#include <unistd.h>

#include <csignal>
#include <random>

#include "harness/child.h"
#include "harness/environment.h"
#include "link/shm/doorbell.h"
#include "link/shm/layout.h"
#include "rig.h"

namespace ibx::test {
namespace {

Settings with_credits(std::optional<size_t> credits) {
    Settings settings = Settings::defaults();
    settings.credits = credits;
    return settings;
}

// One direction of a connection, with the frames that should be on their way.
class Stream {
public:
    Stream(End& from, End& to) : from_(from), to_(to) {}

    void offer(size_t size) {
        if (from_.try_send(size, sent_)) {
            sizes_.push_back(size);
            ++sent_;
        } else {
            refused_ = true;
            writables_at_refusal_ = from_.writables;
        }
    }

    void check_arrivals() {
        for (; !to_.frames.empty(); to_.frames.pop_front(), sizes_.pop_front()) {
            require(!sizes_.empty() && to_.frames.front().size() == sizes_.front(), "the size is as sent");
            check_pattern(to_.frames.front(), sent_ - sizes_.size());
        }
    }

    bool settled() const { return sizes_.empty() && (!refused_ || from_.writables > writables_at_refusal_); }

private:
    End& from_;
    End& to_;
    std::deque<size_t> sizes_;
    uint64_t sent_ = 0;
    size_t writables_at_refusal_ = 0;
    bool refused_ = false;
};

void exchange_at_random(Host& left, Host& right, unsigned seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    auto [near, far] = join(left, right);
    std::array streams{Stream(near, far), Stream(far, near)};
    const size_t longest = std::array<size_t, 4>{shm::kMaxPairedFrame, 300, 5000, shm::kMaxFrame}[seed % 4];
    for (int step = 0; step < 400; ++step) {
        Stream& stream = streams[random() % 2];
        for (size_t burst = random() % 40; burst > 0; --burst) stream.offer(random() % (longest + 1));
        Host& host = random() % 2 ? left : right;
        for (size_t polls = random() % 6; polls > 0; --polls) host.poll();
        if (random() % 20 == 0) host.link->arm();
        if (random() % 20 == 0) host.link->service(now() + std::chrono::seconds(1000 * seed + 2 * step));
        for (Stream& each : streams) each.check_arrivals();
    }
    while (left.poll() + right.poll() + left.poll() > 0) continue;
    for (Stream& stream : streams) {
        stream.check_arrivals();
        EXPECT_TRUE(stream.settled());
    }
}

TEST(Frames, ArriveIntactAndInOrder) {
    for (unsigned seed = 0; seed < scaled(4, 12, 400); ++seed) {
        Host left, right(with_credits(seed % 3 == 0 ? std::optional<size_t>(2) : std::nullopt));
        exchange_at_random(left, right, seed);
    }
}

TEST(Frames, BothEndsMayShareALink) {
    Host host;
    exchange_at_random(host, host, 3);
}

TEST(Frames, EitherSidesCreditsLimitWhatIsInFlight) {
    Host left, right(with_credits(3));
    auto [near, far] = join(left, right);
    EXPECT_EQ(near.send_until_refused(8), 3U);
    EXPECT_EQ(far.send_until_refused(8), 3U);
    EXPECT_FALSE(near.try_send(8, 0));

    right.poll();
    left.poll();
    EXPECT_EQ(near.writables, 0U) << "the frames are still in the reader's hands";
    right.poll();
    left.poll_steadily();
    EXPECT_EQ(near.writables, 1U);
    EXPECT_EQ(near.send_until_refused(8), 3U);
}

// As when each batch is answered by one ack.
TEST(Frames, ComeInBatchesEvenIfEachIsAnswered) {
    Host left, right;
    auto [near, far] = join(left, right);
    for (int frame = 0; frame < 20; ++frame) ASSERT_TRUE(near.try_send(8, 0));
    for (int round = 0; round < 2; ++round) {
        ASSERT_TRUE(far.try_send(8, 0));
        right.poll();
    }
    EXPECT_EQ(far.frames.size(), 20U);
}

TEST(Frames, StayValidAfterCloseUntilTheNextPoll) {
    Host left, right;
    auto [near, far] = join(left, right);
    near.try_send(5000, 7);
    const LinkEvent event = right.link->poll().front();
    near.connection.reset();
    far.connection.reset();
    EXPECT_EQ(event.connection->owner, nullptr);
    check_pattern({reinterpret_cast<const uint8_t*>(event.frame), event.size}, 7);
}

TEST(Frames, AreRefusedOnceThePeerHasClosed) {
    Host left, right;
    auto [near, far] = join(left, right);
    far.connection.reset();
    EXPECT_FALSE(near.try_send(8, 0));
    left.poll();
    EXPECT_TRUE(near.down);
}

TEST(Frames, OutliveAKilledSender) {
    Host receiver;
    Child sender([address = receiver.address()](Pipe& parent) {
        Host host;
        parent.send(host.connect(address).send_until_refused(10'000));
        parent.await();
    });
    End& end = receiver.answer();
    const auto sent = sender.receive<size_t>();
    sender.kill();

    receiver.run_until("down", [&] { return end.down; });
    EXPECT_EQ(end.connection->fault.code, FI_ECONNRESET);
    ASSERT_EQ(end.frames.size(), sent);
    for (size_t i = 0; i < sent; ++i) check_pattern(end.frames[i], i);
}

TEST(Frames, DeathShowsThoughAChildKeepsTheSocket) {
    Host survivor;
    Child doomed([address = survivor.address()](Pipe& parent) {
        Host host;
        host.connect(address);
        leave_descriptors_with_a_child(parent);
        parent.notify();
        pause();
    });
    End& end = survivor.answer();
    doomed.await();
    kill(doomed.pid(), SIGKILL);
    survivor.run_until("down", [&] { return end.down; });
    doomed.notify();
}

TEST(ManyPeers, IdleOnesAreNotPolledAndAllAreHeard) {
    Host hub, spokes;
    std::vector<Ends> pairs;
    while (pairs.size() < 100) pairs.push_back(join(spokes, hub));
    for (const size_t frames : {1, 50}) {
        for (Ends& pair : pairs) {
            pair.far.frames.clear();
            for (size_t i = 0; i < frames; ++i) ASSERT_TRUE(pair.near.try_send(8, i));
        }
        while (hub.poll() > 0) continue;
        for (Ends& pair : pairs) EXPECT_EQ(pair.far.frames.size(), frames);
        hub.poll_steadily();
        EXPECT_LE(hub.polled_rings(), 1U);
    }
}

TEST(ManyPeers, ARingCostsTheSameWithAnyNumberOfThem) {
    using shm::Doorbell;
    const Doorbell doorbell(Mapping(Doorbell::kBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS));
    for (size_t number = 0; number < 2 * Doorbell::kBits; number += 37) {
        doorbell.ring(Doorbell::Bit::number(number));
        std::vector<size_t> looked_at;
        doorbell.take_bits(doorbell.take_groups(), number + 1,
                           [&](size_t each) { looked_at.push_back(each); });
        ASSERT_LE(looked_at.size(), 2U);
        ASSERT_EQ(looked_at.back(), number % Doorbell::kBits);
    }
}

TEST(ManyPeers, BusyOnesDoNotStarveTheRest) {
    Host hub, spokes;
    std::vector<Ends> pairs;
    while (pairs.size() < 10) pairs.push_back(join(spokes, hub));
    for (size_t round = 0; round < pairs.size(); ++round) {
        for (Ends& pair : pairs) pair.near.send_until_refused(8);
        hub.poll();
    }
    for (Ends& pair : pairs) EXPECT_FALSE(pair.far.frames.empty());
}

TEST(Memory, APeerCostsSevenPagesAndBulkPagesAreGivenBack) {
    const size_t page = getpagesize();
    Host left, right;
    const size_t before = shared_resident_bytes();
    auto [near, far] = join(left, right);
    const auto per_side = [&] { return (shared_resident_bytes() - before) / 2; };
    const auto exchange = [&, &near = near, &far = far](int rounds) {
        for (int i = 0; i < rounds; ++i) {
            ASSERT_TRUE(near.try_send(2 * i % 300, 0) && far.try_send(2 * i % 300, 0));
            left.poll();
            right.poll();
        }
    };
    exchange(150);
    EXPECT_LE(per_side(), 8 * page) << "seven, and the link's own doorbell";
    exchange(1000);
    EXPECT_LE(per_side(), 8 * page + 64 * kKiB)
        << "a lane that is busy enough to be polled spreads its frames";

    near.send_until_refused(shm::kMaxFrame);
    right.poll_steadily();
    EXPECT_GT(per_side(), shm::kBulkBytes / 2);
    left.poll_steadily();
    for (const Duration later : {10s, 20s}) {
        left.link->service(now() + later);
        right.link->service(now() + later);
    }
    EXPECT_LE(per_side(), 8 * page);
    EXPECT_TRUE(near.try_send(shm::kMaxFrame, 0));
}

TEST(Memory, StalledPeersShareABudgetAndBlockNobody) {
    Host hub, spokes;
    size_t in_flight = 0;
    for (int peer = 0; peer < 40; ++peer) {
        const size_t sent = join(hub, spokes).near.send_until_refused(shm::kMaxFrame);
        EXPECT_GE(sent, 3U);
        in_flight += sent * shm::kMaxFrame;
    }
    EXPECT_LE(in_flight, 8 * kMiB + 40 * 128 * kKiB);
}

} // namespace
} // namespace ibx::test
