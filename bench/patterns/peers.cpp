// Work for one peer or endpoint, which must not cost more because there are many.
#include "harness/environment.h"
#include "patterns/pattern.h"
#include "patterns/rig.h"

namespace ibx::growth {
namespace {

// Receives or messages for each peer. One would do, but a walk over all of them would then hide behind the
// fixed costs.
constexpr size_t kEach = 32;
constexpr size_t kPostsPerMember = 4;

void remove_addresses(size_t count) {
    // The spokes would otherwise start to disconnect after some milliseconds, which only a large run lasts.
    const Setting standby("FI_IBX_PROGRESS_INTERVAL", "600s");
    Star star(count);
    for (fi_addr_t source = 0; source < count; ++source)
        for (uint64_t tag = 0; tag < kEach; ++tag)
            check(fi_trecv(star.hub.ep(), nullptr, 0, nullptr, source, tag, 0, nullptr));
    measure([&] {
        for (fi_addr_t source = count; source-- > 0;) {
            check(fi_av_remove(star.hub.av.get(), &source, 1, 0));
            collect(star.hub, star.spokes[0], kEach, FI_ECANCELED);
        }
    });
}

void close_with_messages_unexpected(size_t count) {
    uint64_t buffer = 0;
    Star star(count);
    for (size_t i = 0; i < count * kEach; ++i) star.send(i / kEach, 0, i, i % kEach == kEach - 1);

    // The hub keeps a peer that has an address or a message there. This one has neither and closes last, so
    // the hub forgets it once it has seen them all go.
    Node last(star.spokes[0].domain, kTagged);
    check(fi_trecv(star.hub.ep(), nullptr, 0, nullptr, FI_ADDR_UNSPEC, 1, 0, nullptr));
    check(fi_tinject(last.ep(), nullptr, 0, last.insert(star.hub.name()), 1));
    collect(star.hub, last, 1);
    require(star.hub.statistic("peers") == count + 1, "the hub knows every peer");

    measure([&] {
        for (Node& spoke : star.spokes) check(try_close(spoke.endpoint));
        check(try_close(last.endpoint));
        await_peers(star.hub, count);
    });

    for (size_t i = 0; i < count * kEach; ++i) {
        check(fi_trecv(star.hub.ep(), &buffer, sizeof buffer, nullptr, FI_ADDR_UNSPEC, 0, 0, nullptr));
        collect(star.hub, star.hub, 1);
        require(buffer == i, "the messages outlive their senders");
    }
}

// The context runs empty each time, so each post has to ask whether a member has a message waiting.
void post_to_shared_context(size_t count, bool message_first) {
    uint64_t buffer = 0;
    const SharedContext shared(count);
    const Node& member = shared.members.back();
    Node client(kTagged);
    const fi_addr_t to = client.insert(member.name());
    const auto post = [&] {
        check(fi_recv(shared.context.get(), &buffer, sizeof buffer, nullptr, FI_ADDR_UNSPEC, nullptr));
    };
    const auto pass = [&](uint64_t value) {
        if (!message_first) post();
        check(fi_inject(client.ep(), &value, sizeof value, to));
        poll(member);
        if (message_first) post();
        collect(member, client, 1);
        require(buffer == value, "the message arrives");
    };
    pass(1);
    check(fi_inject(client.ep(), nullptr, 0, to));
    poll(member);
    require(member.statistic("unexpected_messages") == 1, "one poll takes a message in");
    post();
    collect(member, client, 1);
    measure([&] {
        for (size_t i = 0; i < count * kPostsPerMember; ++i) pass(i);
    });
    require_traffic(member);
}

} // namespace

void add_peers(Patterns& patterns) {
    patterns.insert(patterns.end(), {{"peers: remove addresses that have directed receives",
                                      Pattern::endpoints, remove_addresses},
                                     {"peers: close while their messages are unexpected", Pattern::endpoints,
                                      close_with_messages_unexpected},
                                     {"shared context: N members, receive first", Pattern::members,
                                      [](size_t count) { post_to_shared_context(count, false); }},
                                     {"shared context: N members, message first", Pattern::members,
                                      [](size_t count) { post_to_shared_context(count, true); }}});
}

} // namespace ibx::growth
