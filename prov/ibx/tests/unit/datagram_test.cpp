#include <gtest/gtest.h>

#include <random>

#include "wired.h"

namespace ibx::datagram {
namespace {

// With the congestion window wide open, and nothing under way.
void warm_up(Wired& path) {
    for (uint32_t count = 0; count < kMostInFlight; ++count) path.send(8);
    path.finish();
    ASSERT_EQ(path.sender.window(), kMostInFlight);
}

TEST(Datagrams, ArriveOnceAndInOrderWhateverTheNetworkDoes) {
    for (uint32_t seed = 0; seed < 50; ++seed) {
        std::mt19937 random(seed);
        Wired path(UINT32_MAX - random() % 300); // so that the numbers wrap
        size_t asked = 0;
        for (int step = 0; step < 2000; ++step) {
            const bool is_outward = random() % 2;
            auto& queue = is_outward ? path.outward : path.back;
            const unsigned roll = random() % 20;
            if (roll == 0) path.probe();
            if (roll == 1) path.window = random() % (kMostInFlight + 1);
            if (roll < 5 && path.send(random() % (is_outward ? 100 : Wired::kLongestFrame + 1), roll == 2))
                asked += roll == 2;
            if (roll < 5 || queue.empty()) continue;
            const Wired::Datagram datagram = Wired::take(queue, roll < 8 ? random() % queue.size() : 0);
            if (roll == 8) queue.push_back(datagram);
            if (roll > 17) continue;
            if (is_outward) {
                path.arrive(datagram);
            } else {
                path.answer(datagram);
            }
        }
        path.window = kMostInFlight;
        path.finish();
        ASSERT_TRUE(path.received == path.sent) << "seed " << seed;
        ASSERT_EQ(path.confirmed, asked) << "seed " << seed;
        ASSERT_GT(path.resends, 0U) << "seed " << seed;
    }
}

TEST(Datagrams, OnlyWhatIsLostGoesAgainAndTheWindowHalvesOnce) {
    Wired path;
    warm_up(path);
    for (int count = 0; count < 40; ++count) path.send(8);
    for (const size_t lost : {20, 10, 5}) Wired::take(path.outward, lost);
    while (!path.outward.empty()) path.arrive(Wired::take(path.outward));
    while (!path.back.empty()) path.answer(Wired::take(path.back));
    EXPECT_EQ(path.resends, 3U);
    EXPECT_EQ(path.sender.window(), kMostInFlight / 2);
    path.finish();
    EXPECT_EQ(path.resends, 3U);
    EXPECT_TRUE(path.received == path.sent);
}

TEST(Datagrams, ASlowPeerAndSlightReorderingCauseNoResend) {
    Wired path;
    warm_up(path);
    for (int count = 0; count < 10; ++count) path.send(8);
    std::swap(path.outward[2], path.outward[4]);
    for (int count = 0; count < 10; ++count) path.probe();
    path.finish();
    EXPECT_EQ(path.resends, 0U);
    EXPECT_TRUE(path.received == path.sent);
}

TEST(Datagrams, TheReceiversWindowHoldsTheSenderBack) {
    Wired path;
    path.window = 3;
    for (int count = 0; count < 50; ++count) path.send(8);
    while (!path.sender.is_drained()) {
        ASSERT_LE(path.outward.size(), 3U);
        while (!path.outward.empty()) path.arrive(Wired::take(path.outward));
        while (!path.back.empty()) path.answer(Wired::take(path.back));
    }
    EXPECT_EQ(path.received.size(), 50U);
}

TEST(Datagrams, AFrameThatIsTooLongIsRefused) {
    Wired path;
    const Wired::Buffer part(Wired::kLongestFrame / 2 + 1);
    Receiver::Frame frame;
    EXPECT_EQ(path.receiver.take({.sequence = 0, .type = PacketType::part}, part, frame),
              Receiver::Outcome::taken);
    EXPECT_EQ(path.receiver.take({.sequence = 1, .type = PacketType::data}, part, frame),
              Receiver::Outcome::too_long);
}

} // namespace
} // namespace ibx::datagram
