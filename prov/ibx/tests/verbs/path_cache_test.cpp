// Connects that wait for another's path query.
#include <arpa/inet.h>
#include <poll.h>

#include "link/verbs/cm/path_cache.h"
#include "simulated.h"

namespace ibx::verbs_test {
namespace {

// Three ids want the same path, and only the first has asked for it.
class PathQueue : public Simulated {
protected:
    void SetUp() override {
        sim::reset({.personality = sim::Personality::infiniband, .adapters = 2});
        channel = rdma_create_event_channel();
        sockaddr_in ends[2] = {{AF_INET}, {AF_INET}};
        for (int adapter : {0, 1})
            inet_pton(AF_INET, sim::ipv4_address(adapter).c_str(), &ends[adapter].sin_addr);
        for (size_t index = 0; index < ids.size(); ++index) {
            ASSERT_EQ(rdma_create_id(channel, &ids[index], &requests[index], RDMA_PS_TCP), 0);
            ASSERT_EQ(rdma_resolve_addr(ids[index], reinterpret_cast<sockaddr*>(&ends[0]),
                                        reinterpret_cast<sockaddr*>(&ends[1]), 1),
                      0);
            ASSERT_EQ(next_event(), RDMA_CM_EVENT_ADDR_RESOLVED);
        }
        sim::set_stepped(true);
        for (size_t index = 0; index < ids.size(); ++index)
            requests[index].emplace(ids[index], std::nullopt, 1);
        ASSERT_EQ(sim::counters().path_queries, 1U);
    }

    void TearDown() override {
        for (auto& request : requests) request.reset();
        for (rdma_cm_id* id : ids) {
            if (id) rdma_destroy_id(id);
        }
        rdma_destroy_event_channel(channel);
        Simulated::TearDown();
    }

    std::optional<rdma_cm_event_type> next_event() const {
        sim::settle();
        pollfd readable{channel->fd, POLLIN, 0};
        rdma_cm_event* event = nullptr;
        if (poll(&readable, 1, 0) != 1 || rdma_get_cm_event(channel, &event) != 0) return std::nullopt;
        const rdma_cm_event copy = *event;
        rdma_ack_cm_event(event);
        auto& request = *static_cast<std::optional<verbs::PathRequest>*>(copy.id->context);
        if (request) request->on_event(copy.event, copy.status);
        return copy.event;
    }

    rdma_event_channel* channel = nullptr;
    std::array<rdma_cm_id*, 3> ids{};
    std::array<std::optional<verbs::PathRequest>, 3> requests;
};

TEST_F(PathQueue, TheNextInLineRepeatsAnAbandonedQuery) {
    requests[0].reset();
    rdma_destroy_id(std::exchange(ids[0], nullptr));
    EXPECT_EQ(next_event(), RDMA_CM_EVENT_ROUTE_RESOLVED);
    EXPECT_EQ(next_event(), RDMA_CM_EVENT_ROUTE_RESOLVED);
    EXPECT_EQ(sim::counters().path_queries, 2U);
}

TEST_F(PathQueue, AfterAFailedQueryAllAskAtOnce) {
    sim::set_cable(0, false);
    EXPECT_EQ(next_event(), RDMA_CM_EVENT_ROUTE_ERROR);
    EXPECT_EQ(sim::counters().path_queries, 3U);
    sim::set_cable(0, true);
    EXPECT_EQ(next_event(), RDMA_CM_EVENT_ROUTE_RESOLVED);
    EXPECT_EQ(next_event(), RDMA_CM_EVENT_ROUTE_RESOLVED);
}

} // namespace
} // namespace ibx::verbs_test
