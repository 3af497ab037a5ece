#include <ifaddrs.h>

#include <atomic>
#include <thread>
#include <utility>

#include "sim/test/rig.h"

namespace ibx::sim {
namespace {

using SimConnections = Rig;
using Events = std::vector<ibv_event_type>;

TEST_F(SimConnections, EachInterfaceAddressBindsToItsAdapter) {
    start();
    ifaddrs* interfaces = nullptr;
    ASSERT_EQ(getifaddrs(&interfaces), 0);
    std::string names;
    for (const ifaddrs* interface = interfaces; interface; interface = interface->ifa_next) {
        rdma_cm_id* id = nullptr;
        rdma_create_id(nullptr, &id, nullptr, RDMA_PS_TCP);
        ASSERT_EQ(rdma_bind_addr(id, interface->ifa_addr), 0);
        EXPECT_NE(rdma_get_src_port(id), 0);
        names += ibv_get_device_name(id->verbs->device);
        rdma_destroy_id(id);
    }
    freeifaddrs(interfaces);
    EXPECT_EQ(names, "sim0sim0sim1sim1");
}

TEST_F(SimConnections, AWildcardListenerOwnsItsPort) {
    start();
    listen();
    auto taken = address(ipv4_address(0), kListenPort);
    rdma_create_id(client.events, &client.id, nullptr, RDMA_PS_TCP);
    EXPECT_EQ(rdma_bind_addr(client.id, as_sockaddr(taken)), -1);
    EXPECT_EQ(errno, EADDRINUSE);
}

TEST_F(SimConnections, PrivateDataIsLimitedAndPaddedAndDepthsAreSwapped) {
    start();
    listen();
    resolve(ipv6_address(1));
    const std::string data(200, 'x');
    client.parameters = {data.data(), 57, 3, 5};
    EXPECT_EQ(rdma_connect(client.id, &client.parameters), -1);
    EXPECT_EQ(broken_rules(), "private-data");
    client.parameters.private_data_len = 2;
    ASSERT_EQ(rdma_connect(client.id, &client.parameters), 0);
    const Event request = server.next_event();
    server.id = request.id;
    EXPECT_EQ(request.private_data, "xx" + std::string(54, '\0'));
    EXPECT_EQ(request.parameters.responder_resources, 5);
    EXPECT_EQ(request.parameters.initiator_depth, 3);

    server.create_queue_pair();
    server.parameters.initiator_depth = 4;
    EXPECT_EQ(rdma_accept(server.id, &server.parameters), -1);
    EXPECT_EQ(rdma_reject(server.id, data.data(), 149), -1);
    EXPECT_EQ(broken_rules(), "read-depth private-data");
    ASSERT_EQ(rdma_reject(server.id, data.data(), 1), 0);
    const Event rejection = client.next_event();
    EXPECT_EQ(rejection.type, RDMA_CM_EVENT_REJECTED);
    EXPECT_EQ(rejection.status, 28);
    EXPECT_EQ(rejection.private_data, "x" + std::string(147, '\0'));
}

TEST_F(SimConnections, IwarpRejectsWithAnErrno) {
    start_iwarp();
    resolve();
    rdma_connect(client.id, &client.parameters);
    EXPECT_EQ(client.next_event().status, -ECONNREFUSED);
}

TEST_F(SimConnections, AFullBacklogRejects) {
    start();
    listen(1);
    resolve();
    rdma_connect(client.id, &client.parameters);
    rdma_cm_id* first = client.id;
    resolve();
    rdma_connect(client.id, &client.parameters);
    const Event event = client.next_event();
    EXPECT_EQ(event.type, RDMA_CM_EVENT_REJECTED);
    EXPECT_EQ(event.id, client.id);
    rdma_destroy_qp(first);
    rdma_destroy_id(first);
}

TEST_F(SimConnections, AFrameCanArriveBeforeEstablished) {
    for (uint64_t seed = 1;; ++seed) {
        ASSERT_LT(seed, 100U);
        start({.personality = Personality::infiniband, .stepped = true, .seed = seed});
        listen();
        resolve();
        rdma_connect(client.id, &client.parameters);
        accept(server.next_event().id);
        server.receive(server.bytes(0, 8));
        client.next_event();
        auto entry = client.bytes(0, 8);
        client.post(send(entry));
        while (server.poll().empty()) ASSERT_TRUE(step());
        if (!readable(server.events->fd)) break;
        TearDown();
        client = server = {};
    }
    EXPECT_EQ(server.async_events(), Events{IBV_EVENT_COMM_EST});
    EXPECT_EQ(rdma_notify(server.id, IBV_EVENT_COMM_EST), 0);
    EXPECT_EQ(server.next_event().type, RDMA_CM_EVENT_ESTABLISHED);
}

TEST_F(SimConnections, OnIwarpTheConnectorSendsFirst) {
    start_iwarp();
    connect();
    auto entry = server.bytes(0, 8);
    EXPECT_EQ(server.post(send(entry)), -EINVAL);
    EXPECT_EQ(broken_rules(), "connector-first");
}

TEST_F(SimConnections, EachSideFlushesWhenItDisconnects) {
    start();
    connect();
    server.receive(server.bytes(0, 8));
    rdma_disconnect(client.id);
    EXPECT_EQ(client.next_event().type, RDMA_CM_EVENT_DISCONNECTED);
    EXPECT_EQ(server.next_event().type, RDMA_CM_EVENT_DISCONNECTED);
    EXPECT_TRUE(server.poll().empty());
    rdma_disconnect(server.id);
    EXPECT_EQ(server.outcome(), IBV_WC_WR_FLUSH_ERR);
}

TEST_F(SimConnections, DestroyingWithAnUnacknowledgedEventIsAViolation) {
    start();
    resolve();
    rdma_connect(client.id, &client.parameters);
    rdma_cm_event* event = nullptr;
    rdma_get_cm_event(client.events, &event);
    rdma_destroy_qp(client.id);
    rdma_destroy_id(std::exchange(client.id, nullptr));
    rdma_ack_cm_event(event);
    EXPECT_EQ(broken_rules(), "event-acknowledgement");
}

TEST_F(SimConnections, ABlockingReadWakesAndItsThreadMayAcknowledgeLate) {
    start();
    std::atomic<bool> fetched = false;
    std::thread reader([&] {
        ibv_async_event event;
        ibv_get_async_event(client.domain->context, &event);
        fetched = true;
        ibv_ack_async_event(&event);
    });
    fail_completion_queues(0);
    while (!fetched) std::this_thread::yield();
    EXPECT_EQ(ibv_destroy_cq(std::exchange(client.queue, nullptr)), 0);
    reader.join();
}

TEST_F(SimConnections, ACallIsNoCancellationPoint) {
    start();
    connect();
    server.receive(server.bytes(0, 8));
    ibv_req_notify_cq(server.queue, 0);
    int posted = -1;
    std::thread([&] {
        auto entry = client.bytes(0, 8);
        pthread_cancel(pthread_self());
        posted = client.post(send(entry));
        pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, nullptr);
    }).join();
    EXPECT_EQ(posted, 0);
    EXPECT_TRUE(readable(server.channel->fd));
}

TEST_F(SimConnections, EventsFollowAMigratedId) {
    start();
    resolve();
    rdma_connect(client.id, &client.parameters);
    ASSERT_EQ(rdma_migrate_id(client.id, server.events), 0);
    EXPECT_FALSE(readable(client.events->fd));
    EXPECT_EQ(server.next_event().type, RDMA_CM_EVENT_REJECTED);
}

TEST_F(SimConnections, PortsGoDownAndAdaptersGoAway) {
    start();
    connect();
    set_port(0, false);
    ibv_port_attr port;
    ibv_query_port(client.id->verbs, 1, &port);
    EXPECT_EQ(port.state, IBV_PORT_DOWN);
    set_port(0, true);
    remove_adapter(0);
    EXPECT_EQ(client.async_events(),
              (Events{IBV_EVENT_PORT_ERR, IBV_EVENT_PORT_ACTIVE, IBV_EVENT_DEVICE_FATAL}));
    EXPECT_EQ(client.next_event().type, RDMA_CM_EVENT_DEVICE_REMOVAL);
    EXPECT_EQ(ibv_alloc_pd(client.id->verbs), nullptr);
}

TEST(SimViolations, AbortByDefault) {
    const auto break_a_rule = [] {
        reset();
        char byte = 0;
        ibv_reg_mr(ibv_alloc_pd(rdma_get_devices(nullptr)[0]), &byte, 1, unsigned{IBV_ACCESS_REMOTE_WRITE});
    };
    EXPECT_DEATH(break_a_rule(), "broken rule access-rights");
}

} // namespace
} // namespace ibx::sim
