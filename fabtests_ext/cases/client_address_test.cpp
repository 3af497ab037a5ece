// The address that an FI_EP_MSG client is known by.
#include "cases/common.h"

#include <rdma/fi_cm.h>

#include <set>

namespace ibx::test {
namespace {

TEST(ClientAddress, IsItsOwnAndTheSameOnBothSides) {
    Listener listener;
    std::deque<Node> clients;
    std::vector<std::unique_ptr<Node>> servers;
    std::set<std::string> seen{listener.name().text()};
    for (int count = 0; count < 3; ++count) {
        Node& client = clients.emplace_back(Options{.type = FI_EP_MSG});
        const Address server_name = listener.name();
        check(fi_connect(client.ep(), &server_name.storage, nullptr, 0));
        const Event request = expect_event(listener.eq.get(), FI_CONNREQ);
        Node& server = *servers.emplace_back(listener.endpoint_for(request));
        check(fi_accept(server.ep(), nullptr, 0));
        expect_event(server.eq.get(), FI_CONNECTED);
        expect_event(client.eq.get(), FI_CONNECTED);

        Address requested, peer;
        std::memcpy(&requested.storage, request.info->dest_addr, request.info->dest_addrlen);
        size_t size = sizeof peer.storage;
        check(fi_getpeer(server.ep(), &peer.storage, &size));
        EXPECT_NE(peer.port(), 0);
        EXPECT_EQ(peer.text(), client.name().text());
        EXPECT_EQ(peer.text(), requested.text());
        EXPECT_TRUE(seen.insert(peer.text()).second) << peer.text();
    }
}

} // namespace
} // namespace ibx::test
