// fi_cancel() on each queue that can be long.
#include "patterns/pattern.h"
#include "patterns/rig.h"

namespace ibx::growth {
namespace {

// The largest queue that the provider grants.
constexpr Options kDeepQueue{.caps = FI_MSG | FI_TAGGED, .tx_size = 65536, .cq_size = 64};

// An operation's context is its flag, which its error entry sets.
class Contexts {
public:
    explicit Contexts(size_t count) : ended_(count) {}

    void* operator[](size_t index) { return &ended_[index]; }

    void cancel_all(fid_ep* owner, Order order, const Node& reporter, const Node& other) {
        const std::vector<size_t> cancelling_order = sequence(ended_.size(), order);
        measure([&] {
            for (const size_t i : cancelling_order) check(fi_cancel(&owner->fid, &ended_[i]));
            collect(reporter, other, ended_.size(), [](const Completion& entry) {
                require(entry.err == FI_ECANCELED, "the operation ends as cancelled");
                require(std::exchange(*static_cast<uint8_t*>(entry.op_context), 1) == 0, "it ends once");
            });
        });
    }

private:
    std::vector<uint8_t> ended_;
};

void cancel_receives(size_t count, Order order, bool passed_by) {
    Contexts contexts(count);
    Star star(1);
    for (size_t i = 0; i < count; ++i)
        check(fi_trecv(star.hub.ep(), nullptr, 0, nullptr, FI_ADDR_UNSPEC, i, 0, contexts[i]));
    if (passed_by) star.send(0, count, 0, true);
    contexts.cancel_all(star.hub.ep(), order, star.hub, star.spokes[0]);
}

// What the endpoint once held must not slow it down for ever.
void cancel_after_a_long_queue(size_t count) {
    uint64_t buffer = 0;
    Star star(1);
    const auto receive = [&](uint64_t tag) {
        check(fi_trecv(star.hub.ep(), &buffer, sizeof buffer, nullptr, FI_ADDR_UNSPEC, tag, 0, &buffer));
    };
    for (size_t i = 0; i < count; ++i) receive(i);
    for (size_t i = count; i-- > 0;) star.send(0, i, i, false);
    collect(star.hub, star.spokes[0], count);
    measure([&] {
        for (size_t i = 0; i < count; ++i) {
            receive(i);
            check(fi_cancel(&star.hub.ep()->fid, &buffer));
            collect(star.hub, star.spokes[0], 1, FI_ECANCELED);
        }
    });
}

// The sends wait behind a fence, which waits for a match.
void cancel_queued_sends(size_t count, Order order) {
    Contexts contexts(count);
    Star star(1, kDeepQueue);
    const Node& sender = star.spokes[0];
    const fi_msg_tagged empty{};
    check(fi_tsendmsg(sender.ep(), &empty, FI_COMPLETION | FI_MATCH_COMPLETE));
    check(fi_tsendmsg(sender.ep(), &empty, FI_COMPLETION | FI_FENCE));
    for (size_t i = 0; i < count; ++i) check(fi_tsend(sender.ep(), nullptr, 0, nullptr, 0, 1, contexts[i]));
    require(sender.statistic("queued_ops") > count, "the sends are queued");

    contexts.cancel_all(sender.ep(), order, sender, star.hub);

    for (int i = 0; i < 2; ++i)
        check(fi_trecv(star.hub.ep(), nullptr, 0, nullptr, FI_ADDR_UNSPEC, 0, 0, nullptr));
    collect(sender, star.hub, 2);
    star.send(0, 2, 0, true);
    require(star.hub.statistic("unexpected_messages") == 1, "no cancelled send arrives");
}

void cancel_large_sends(size_t count, Order order) {
    const Bytes message(kMiB);
    Contexts contexts(count);
    Star star(1, kDeepQueue);
    const Node& sender = star.spokes[0];
    for (size_t i = 0; i < count; ++i) {
        check(fi_tsend(sender.ep(), message.data(), message.size(), nullptr, 0, i, contexts[i]));
        poll(star.hub);
    }
    star.send(0, count, 0, true);
    require(sender.statistic("rendezvous_sends") == count &&
                star.hub.statistic("unexpected_messages") == count + 1,
            "the sends wait at the receiver");
    contexts.cancel_all(sender.ep(), order, sender, star.hub);
}

void cancel_shared_receives(size_t count, Order order) {
    Contexts contexts(count);
    const SharedContext shared(1);
    for (size_t i = 0; i < count; ++i)
        check(fi_recv(shared.context.get(), nullptr, 0, nullptr, FI_ADDR_UNSPEC, contexts[i]));
    contexts.cancel_all(shared.context.get(), order, shared.members[0], shared.members[0]);
}

} // namespace

void add_cancelling(Patterns& patterns) {
    const std::pair<const char*, void (*)(size_t, Order)> queues[] = {
        {"receives", [](size_t count, Order order) { cancel_receives(count, order, false); }},
        {"receives that a message passed",
         [](size_t count, Order order) { cancel_receives(count, order, true); }},
        {"receives of a shared context", cancel_shared_receives},
        {"queued sends", cancel_queued_sends},
        {"unmatched large sends", cancel_large_sends}};
    for (const auto& queue : queues) {
        for (const Order order : {Order::forward, Order::reversed}) {
            patterns.push_back({std::string("cancel: ") + queue.first + ", " + name_of(order),
                                Pattern::messages,
                                [cancel = queue.second, order](size_t count) { cancel(count, order); }});
        }
    }
    patterns.push_back(
        {"cancel: one receive at a time, after N completed", Pattern::messages, cancel_after_a_long_queue});
}

} // namespace ibx::growth
