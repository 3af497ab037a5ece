// The matcher's two queues against plain lists, and its budget.

#include <deque>
#include <list>
#include <random>

#include "rig.h"

namespace ibx {
namespace {

// More masks than there are indexes, so that some must share one.
class Queues : public Scripted {
protected:
    uint64_t any_tag() { return random_() % 64; }
    uint64_t any_mask() { return random_() % 2 ? 0 : random_() % 64; }
    Peer* any_source() { return sources_[random_() % 2]; }
    Peer* any_source_or_none() { return random_() % 2 ? any_source() : nullptr; }
    bool one_in(unsigned count) { return random_() % count == 0; }

    static bool matches(uint64_t tag, const Peer* source, uint64_t wanted, uint64_t ignore,
                        const Peer* wanted_source) {
        return ((tag ^ wanted) & ~ignore) == 0 && (!wanted_source || wanted_source == source);
    }

    static constexpr int kSteps = 20'000;

private:
    std::mt19937_64 random_{1};
    Peer* const sources_[2] = {&peer, &peers.route(alias)};
};

TEST_F(Queues, AMessageFindsTheEarliestReceiveThatAcceptsIt) {
    PostedReceives posted;
    std::list<Operation*> model;
    size_t found = 0;
    for (int step = 0; step < kSteps; ++step) {
        if (one_in(2)) {
            Operation& receive =
                worker.operations.take(Role::receive, FI_TAGGED, nullptr, any_source_or_none());
            receive.as_receive() = {.tag = any_tag(), .ignore = any_mask()};
            posted.add(receive);
            model.push_back(&receive);
            continue;
        }
        const uint64_t tag = any_tag();
        const Peer& source = *any_source();
        const auto earliest = std::ranges::find_if(model, [&](const Operation* receive) {
            return matches(tag, &source, receive->tag(), receive->as_receive().ignore, receive->peer);
        });
        Operation* expected = earliest == model.end() ? nullptr : *earliest;
        const Operation* at_once = posted.find_at_once(tag, source);
        ASSERT_TRUE(!at_once || at_once == expected) << step;
        ASSERT_EQ(posted.find(tag, source), expected) << step;
        if (!expected) continue;
        ++found;
        model.erase(earliest);
        posted.remove(*expected);
        worker.operations.give_back(*expected);
    }
    EXPECT_GT(found, size_t{kSteps / 4});
    for (Operation* left : model) posted.remove(*left);
}

TEST_F(Queues, AReceiveFindsTheEarliestMessageThatItAccepts) {
    std::deque<Unexpected> records;
    UnexpectedMessages unexpected;
    std::list<Unexpected*> model;
    size_t found = 0;
    for (int step = 0; step < kSteps; ++step) {
        if (one_in(2)) {
            Unexpected& message = records.emplace_back();
            message.peer = any_source();
            message.tag = any_tag();
            unexpected.add(message);
            model.push_back(&message);
            continue;
        }
        const uint64_t tag = any_tag(), ignore = any_mask();
        const Peer* source = any_source_or_none();
        const auto earliest = std::ranges::find_if(model, [&](const Unexpected* message) {
            return matches(message->tag, message->peer, tag, ignore, source);
        });
        Unexpected* expected = earliest == model.end() ? nullptr : *earliest;
        ASSERT_EQ(unexpected.find(tag, ignore, source), expected) << step;
        if (!expected) continue;
        ++found;
        model.erase(earliest);
        unexpected.remove(*expected);
    }
    EXPECT_GT(found, size_t{kSteps / 4});
}

Settings with_room_for_messages(size_t count) {
    Settings settings = Settings::defaults();
    settings.unexpected_messages = count;
    return settings;
}

class Matching : public Scripted {
protected:
    Matching() : Scripted(with_room_for_messages(3)) { connect(); }

    void hear_message(uint64_t tag, uint64_t payload) {
        hear(wire::Envelope{{wire::Type::eager, wire::kTagged}, tag}, payload);
    }
    uint64_t receive_now(uint64_t tag) {
        uint64_t payload = 0;
        receive(nullptr, tag, {&payload, sizeof payload, nullptr});
        EXPECT_EQ(completion().tag, tag);
        return payload;
    }
};

TEST_F(Matching, MessagesWithOneTagKeepTheirOrderWhileOthersPass) {
    hear_message(1, 10);
    hear_message(2, 20);
    hear_message(1, 30);
    EXPECT_EQ(receive_now(2), 20U);
    EXPECT_EQ(receive_now(1), 10U);
    EXPECT_EQ(receive_now(1), 30U);
}

TEST_F(Matching, AFullBudgetStopsTheSenderUntilReceivesMakeRoom) {
    for (uint64_t tag = 0; tag < 3; ++tag) hear_message(tag, tag);
    EXPECT_EQ(last_said<wire::Header>().type, wire::Type::backpressure);
    EXPECT_EQ(last_said<wire::Header>().detail, uint16_t(wire::Backpressure::refuse_sends));
    hear_message(3, 3); // it was on its way
    EXPECT_EQ(receive_now(3), 3U);
    EXPECT_EQ(last_said<wire::Header>().detail, uint16_t(wire::Backpressure::refuse_sends));
    EXPECT_EQ(receive_now(0), 0U);
    EXPECT_EQ(last_said<wire::Header>().detail, uint16_t(wire::Backpressure::none));
}

TEST_F(Matching, HalfAMessageFailsItsReceiveWhenTheConnectionEnds) {
    hear(wire::EagerHead{{{wire::Type::eager_head, wire::kTagged}, 1}, 16}, uint64_t{10});
    break_off(FI_ECONNRESET);
    receive(nullptr, 1);
    ASSERT_TRUE(queue.has_error());
    EXPECT_EQ(queue.take_error().code, FI_ECONNRESET);
}

} // namespace
} // namespace ibx
