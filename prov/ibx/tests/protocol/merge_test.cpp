// A race that only a scripted link can stage every time.

#include <gtest/gtest.h>

#include "fuzz/scripted_link.h"
#include "protocol/directory.h"
#include "protocol/send.h"

namespace ibx {
namespace {

TEST(Merge, InAPostsOwnPollLeavesThatPostInOrder) {
    Engine engine({{.device = "shm"}, Settings::defaults(), {}, false});
    fuzz::ScriptedLink& link = *fuzz::ScriptedLink::current;
    AddressTable addresses;
    Endpoint endpoint(engine, false);
    endpoint.addresses = &addresses;
    const Address own_name(AF_INET, {192, 0, 2, 1}, 7);
    Peer& peer = route(endpoint, addresses.insert(own_name));
    const fi_addr_t alias = addresses.insert(Address(AF_INET, {192, 0, 2, 2}, 7));
    const auto send = [&](uint64_t tag) {
        ASSERT_TRUE(post_send(route(endpoint, alias), {}, {FI_SEND | FI_TAGGED | FI_INJECT, tag}));
    };

    send(0);
    Hello answer;
    answer.kind = Hello::Kind::duplicate;
    answer.name = own_name;
    link.reject(answer);
    send(1); // its poll finds that answer
    send(2);

    std::vector<uint64_t> tags;
    for (const Operation& request : peer.requests) tags.push_back(request.tag);
    EXPECT_EQ(tags, (std::vector<uint64_t>{0, 1, 2}));
}

} // namespace
} // namespace ibx
