// UD queue pairs, address handles, RDMA_PS_UDP, and RC queue pairs that are connected without rdma_cm.
#include <algorithm>
#include <set>

#include "sim/test/rig.h"

namespace ibx::sim {
namespace {

using namespace std::chrono_literals;

constexpr uint32_t kGrh = sizeof(ibv_grh);
constexpr uint32_t kBuffer = 4096 + kGrh;
constexpr ibv_ah_attr kToServer{.dlid = 2, .sl = 3, .port_num = 1};

Config with_ports(const PortShape& client, const PortShape& server) {
    return {.personality = Personality::infiniband, .ports = {client, server}};
}

class SimDatagrams : public Rig {
protected:
    void TearDown() override {
        for (ibv_qp* pair : pairs_) ibv_destroy_qp(pair);
        for (ibv_ah* handle : handles_) ibv_destroy_ah(handle);
        pairs_.clear();
        handles_.clear();
        Rig::TearDown();
    }

    ibv_qp* create(const Side& side, ibv_qp_type type) {
        ibv_qp_init_attr attributes{nullptr, side.queue, side.queue, nullptr, {kSlots, kSlots, 1, 1, 16},
                                    type};
        ibv_qp* pair = ibv_create_qp(side.domain, &attributes);
        if (pair) pairs_.push_back(pair);
        return pair;
    }

    static int modify(ibv_qp* pair, ibv_qp_attr attributes, int mask) {
        return ibv_modify_qp(pair, &attributes, mask | IBV_QP_STATE);
    }

    ibv_qp* open(const Side& side) {
        ibv_qp* pair = create(side, IBV_QPT_UD);
        EXPECT_EQ(modify(pair, {.qp_state = IBV_QPS_INIT, .qkey = RDMA_UDP_QKEY, .port_num = 1},
                         IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY),
                  0);
        EXPECT_EQ(modify(pair, {.qp_state = IBV_QPS_RTR}, 0), 0);
        EXPECT_EQ(modify(pair, {.qp_state = IBV_QPS_RTS}, IBV_QP_SQ_PSN), 0);
        return pair;
    }

    void open_both(const Config& config = {.personality = Personality::infiniband}) {
        start_over();
        start(config);
        from_ = open(client);
        to_ = open(server);
    }

    ibv_ah* handle(const Side& side, ibv_ah_attr path) {
        ibv_ah* made = ibv_create_ah(side.domain, &path);
        if (made) handles_.push_back(made);
        return made;
    }

    static void receive(const Side& side, ibv_qp* pair, uint32_t size = kBuffer) {
        ibv_sge entry = side.bytes(kBuffer, size);
        ibv_recv_wr request{.sg_list = &entry, .num_sge = 1};
        ibv_recv_wr* refused = nullptr;
        ASSERT_EQ(ibv_post_recv(pair, &request, &refused), 0);
    }

    static int post(const Side& side, ibv_qp* pair, ibv_ah* path, uint32_t number, uint32_t size = 5,
                    uint32_t qkey = RDMA_UDP_QKEY) {
        ibv_sge entry = side.bytes(0, size);
        ibv_send_wr request = send(entry);
        request.wr.ud = {path, number, qkey};
        ibv_send_wr* refused = nullptr;
        return ibv_post_send(pair, &request, &refused);
    }

    // The send has to succeed either way.
    bool arrives(ibv_ah_attr path, uint32_t number, uint32_t size = 5, uint32_t qkey = RDMA_UDP_QKEY) {
        EXPECT_EQ(post(client, from_, handle(client, path), number, size, qkey), 0);
        EXPECT_EQ(client.outcome(), IBV_WC_SUCCESS);
        return server.outcome() == IBV_WC_SUCCESS;
    }

    void listen_for_lookups(int backlog = 0) {
        auto any = address("::", kListenPort);
        ASSERT_EQ(rdma_create_id(server.events, &listener, nullptr, RDMA_PS_UDP), 0);
        ASSERT_EQ(rdma_bind_addr(listener, as_sockaddr(any)), 0);
        ASSERT_EQ(rdma_listen(listener, backlog), 0);
    }

    void look_up(bool ipv6 = false) {
        const auto host = ipv6 ? ipv6_address : ipv4_address;
        auto source = address(host(0), 0);
        auto destination = address(host(1), kListenPort);
        if (client.id) rdma_destroy_id(client.id);
        ASSERT_EQ(rdma_create_id(client.events, &client.id, nullptr, RDMA_PS_UDP), 0);
        ASSERT_EQ(rdma_resolve_addr(client.id, as_sockaddr(source), as_sockaddr(destination), 1), 0);
        ASSERT_EQ(client.next_event().type, RDMA_CM_EVENT_ADDR_RESOLVED);
        ASSERT_EQ(rdma_resolve_route(client.id, 1), 0);
        ASSERT_EQ(client.next_event().type, RDMA_CM_EVENT_ROUTE_RESOLVED);
        rdma_conn_param parameters{"hello", 5};
        ASSERT_EQ(rdma_connect(client.id, &parameters), 0);
    }

    void answer(rdma_cm_id* requested) {
        rdma_conn_param parameters{.private_data = "welcome", .private_data_len = 7, .qp_num = to_->qp_num};
        EXPECT_EQ(rdma_accept(requested, &parameters), 0);
        rdma_destroy_id(requested);
    }

    static void connect_by_hand(ibv_qp* pair, const ibv_qp* peer, uint16_t lid, uint32_t expected_psn) {
        ASSERT_EQ(modify(pair, {.qp_state = IBV_QPS_INIT, .port_num = 1},
                         IBV_QP_ACCESS_FLAGS | IBV_QP_PKEY_INDEX | IBV_QP_PORT),
                  0);
        ASSERT_EQ(modify(pair,
                         {.qp_state = IBV_QPS_RTR,
                          .rq_psn = expected_psn,
                          .dest_qp_num = peer->qp_num,
                          .ah_attr = {.dlid = lid, .port_num = 1}},
                         IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                             IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER),
                  0);
        ASSERT_EQ(modify(pair, {.qp_state = IBV_QPS_RTS},
                         IBV_QP_SQ_PSN | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC |
                             IBV_QP_TIMEOUT),
                  0);
    }

    ibv_qp* from_ = nullptr;
    ibv_qp* to_ = nullptr;
    std::vector<ibv_qp*> pairs_;
    std::vector<ibv_ah*> handles_;
};

TEST_F(SimDatagrams, ThePayloadFollowsTheGrhAndTheCompletionNamesTheSender) {
    open_both();
    client.memory.replace(0, 5, "hello");
    receive(server, to_);
    ASSERT_EQ(post(client, from_, handle(client, kToServer), to_->qp_num), 0);
    const auto completions = server.poll();
    ASSERT_EQ(completions.size(), 1U);
    EXPECT_EQ(completions[0].byte_len, kGrh + 5);
    EXPECT_EQ(completions[0].src_qp, from_->qp_num);
    EXPECT_EQ(completions[0].slid, 1);
    EXPECT_EQ(completions[0].sl, 3);
    EXPECT_EQ(completions[0].wc_flags, 0U);
    EXPECT_EQ(server.memory.substr(kBuffer + kGrh, 6), "hello.");
    EXPECT_TRUE(queue_pairs().front().datagram);
}

TEST_F(SimDatagrams, WhatCannotLandIsDroppedInSilence) {
    open_both(with_ports({}, {.mtu = 1024}));
    EXPECT_FALSE(arrives(kToServer, to_->qp_num));
    EXPECT_EQ(counters().datagrams_without_receive, 1U);
    receive(server, to_);
    EXPECT_FALSE(arrives(kToServer, to_->qp_num + 100));
    EXPECT_FALSE(arrives({.dlid = 1, .port_num = 1}, to_->qp_num));
    EXPECT_FALSE(arrives(kToServer, to_->qp_num, 1025));
    EXPECT_FALSE(arrives(kToServer, to_->qp_num, 5, RDMA_UDP_QKEY + 1));
    set_cable(1, false);
    EXPECT_FALSE(arrives(kToServer, to_->qp_num));
    set_cable(1, true);
    EXPECT_TRUE(arrives(kToServer, to_->qp_num, 1024));
    EXPECT_EQ(counters().datagrams, 7U);
}

TEST_F(SimDatagrams, APartitionNeedsOneFullMember) {
    for (const auto& [pkey, expected] :
         {std::pair<uint16_t, bool>{0x8005, true}, {0x0005, false}, {0x8006, false}}) {
        open_both(with_ports({.pkeys = {0x0005}}, {.pkeys = {pkey}}));
        receive(server, to_);
        EXPECT_EQ(arrives(kToServer, to_->qp_num), expected) << pkey;
    }
}

TEST_F(SimDatagrams, BrokenRulesAreCaught) {
    open_both(with_ports({.mtu = 1024}, {}));
    ibv_ah* path = handle(client, kToServer);
    EXPECT_EQ(post(client, from_, path, to_->qp_num, 1025), EINVAL);
    EXPECT_EQ(post(client, from_, handle(server, kToServer), to_->qp_num), EINVAL);
    receive(server, to_, 5);
    EXPECT_EQ(post(client, from_, path, to_->qp_num), 0);
    EXPECT_EQ(server.outcome(), IBV_WC_LOC_LEN_ERR);
    set_stepped(true);
    EXPECT_EQ(post(client, from_, path, to_->qp_num), 0);
    ibv_destroy_ah(path);
    std::erase(handles_, path);
    EXPECT_EQ(broken_rules(), "message-size address-handle receive-size destroy-order");
}

TEST_F(SimDatagrams, AFailedQueuePairFlushesItsReceives) {
    open_both();
    receive(server, to_);
    fail_queue_pair(to_->qp_num);
    EXPECT_EQ(server.outcome(), IBV_WC_WR_FLUSH_ERR);
    EXPECT_EQ(server.async_events(), std::vector{IBV_EVENT_QP_FATAL});
}

TEST_F(SimDatagrams, AnAdapterMayLackDatagramsOrQueuePairs) {
    start_iwarp();
    EXPECT_EQ(create(client, IBV_QPT_UD), nullptr);
    EXPECT_EQ(errno, EOPNOTSUPP);
    start_over();
    Config config{.personality = Personality::infiniband};
    config.limits.queue_pairs_per_context = 1;
    start(config);
    refuse_queue_pairs(0, true);
    EXPECT_EQ(create(client, IBV_QPT_RC), nullptr);
    EXPECT_NE(create(client, IBV_QPT_UD), nullptr);
    EXPECT_EQ(create(client, IBV_QPT_UD), nullptr);
    EXPECT_EQ(errno, ENOMEM);
    EXPECT_NE(create(server, IBV_QPT_RC), nullptr);
}

TEST_F(SimDatagrams, FaultsLoseRepeatAndReorder) {
    constexpr int kCount = 100;
    for (const bool stepped : {false, true}) {
        open_both({.personality = Personality::infiniband, .stepped = stepped});
        ibv_ah* path = handle(client, kToServer);
        const auto run = [&](const DatagramFaults& faults) {
            set_datagram_faults(faults);
            std::vector<uint32_t> sizes;
            for (int size = 0; size <= kCount; ++size) {
                while (queue_pairs().back().receives_posted < kSlots) receive(server, to_);
                if (size < kCount) post(client, from_, path, to_->qp_num, size);
                if (size == kCount) pass_time(1ms);
                settle();
                client.poll();
                for (const ibv_wc& completion : server.poll()) sizes.push_back(completion.byte_len);
            }
            return sizes;
        };
        EXPECT_LT(run({.loss = 0.2}).size(), kCount);
        EXPECT_GT(run({.duplication = 0.2}).size(), kCount);
        const auto reordered = run({.reordering = 0.1});
        EXPECT_EQ(std::set(reordered.begin(), reordered.end()).size(), kCount);
        EXPECT_FALSE(std::ranges::is_sorted(reordered));
    }
}

TEST_F(SimDatagrams, ATestMayDropChangeAndForgeThem) {
    open_both();
    receive(server, to_);
    on_datagram([](Frame& frame) {
        frame.bytes[0] = std::byte{'!'};
        return frame.bytes.size() > 1;
    });
    EXPECT_FALSE(arrives(kToServer, to_->qp_num, 1));
    EXPECT_TRUE(arrives(kToServer, to_->qp_num, 2));
    EXPECT_EQ(server.memory[kBuffer + kGrh], '!');
    receive(server, to_);
    inject_datagram(to_->qp_num, {std::byte{'?'}}, from_->qp_num);
    EXPECT_EQ(server.poll().at(0).src_qp, from_->qp_num);
    EXPECT_EQ(server.memory[kBuffer + kGrh], '?');
}

TEST_F(SimDatagrams, RoceHasEachAddressInBothVersionsAndNeedsAGrh) {
    open_both(with_ports({.ethernet = true}, {.ethernet = true, .no_ip = true}));
    std::vector<ibv_gid_entry> table(16);
    EXPECT_EQ(ibv_query_gid_table(server.domain->context, table.data(), table.size(), 0), 2);
    EXPECT_EQ(ibv_query_gid_table(client.domain->context, table.data(), table.size(), 0), 6);
    EXPECT_EQ(table[2].gid_type, IBV_GID_TYPE_ROCE_V1);
    EXPECT_EQ(table[3].gid_type, IBV_GID_TYPE_ROCE_V2);
    EXPECT_EQ(table[3].gid.raw[12], 192);
    EXPECT_EQ(ibv_query_gid_ex(client.domain->context, 1, 6, table.data(), 0), ENODATA);
    EXPECT_EQ(handle(client, kToServer), nullptr);
    ibv_ah_attr path{.grh = {.sgid_index = 1}, .is_global = 1, .port_num = 1};
    ASSERT_EQ(ibv_query_gid(server.domain->context, 1, 1, &path.grh.dgid), 0);
    receive(server, to_);
    EXPECT_TRUE(arrives(path, to_->qp_num));
}

TEST_F(SimDatagrams, ALookupGivesTheWayThereAndTheFirstDatagramTheWayBack) {
    for (const auto& [ethernet, ipv6] : {std::pair{false, false}, {true, false}, {true, true}}) {
        open_both(with_ports({.ethernet = ethernet}, {.ethernet = ethernet}));
        listen_for_lookups();
        look_up(ipv6);
        const Event request = server.next_event();
        EXPECT_EQ(request.private_data, "hello" + std::string(175, '\0'));
        EXPECT_EQ(request.id->qp_type, IBV_QPT_UD);
        answer(request.id);
        const Event reply = client.next_event();
        ASSERT_EQ(reply.type, RDMA_CM_EVENT_ESTABLISHED);
        EXPECT_EQ(reply.private_data, "welcome" + std::string(129, '\0'));
        EXPECT_FALSE(readable(server.events->fd));
        EXPECT_EQ(counters().path_queries, ethernet ? 0U : 1U);

        receive(server, to_);
        receive(client, from_);
        post(client, from_, handle(client, reply.service.ah_attr), reply.service.qp_num, 5,
             reply.service.qkey);
        EXPECT_EQ(client.outcome(), IBV_WC_SUCCESS);
        ibv_wc first = server.poll().at(0);
        auto* grh = reinterpret_cast<ibv_grh*>(&server.memory[kBuffer]);
        handles_.push_back(ibv_create_ah_from_wc(server.domain, &first, grh, 1));
        ASSERT_EQ(post(server, to_, handles_.back(), first.src_qp), 0);
        EXPECT_EQ(client.poll().at(0).src_qp, to_->qp_num);
    }
}

TEST_F(SimDatagrams, ALookupThatFailsIsUnreachableWithAStatus) {
    const auto status = [this] {
        const Event event = client.next_event();
        EXPECT_EQ(event.type, RDMA_CM_EVENT_UNREACHABLE);
        return std::pair(event.status, event.private_data.substr(0, 2));
    };
    open_both();
    listen();
    look_up();
    EXPECT_EQ(status().first, 1);
    rdma_cm_id* const in_other_space = listener;
    listen_for_lookups(1);
    rdma_destroy_id(in_other_space);

    look_up();
    look_up();
    EXPECT_EQ(status().first, 2);
    rdma_destroy_id(server.next_event().id);
    look_up();
    rdma_destroy_id(server.next_event().id);
    EXPECT_EQ(status().first, 2);
    look_up();
    server.id = server.next_event().id;
    ASSERT_EQ(rdma_reject(server.id, "no", 2), 0);
    EXPECT_EQ(status(), std::pair(2, std::string("no")));
}

TEST_F(SimDatagrams, ALostReplyBringsANewRequestAndSilenceATimeout) {
    open_both({.personality = Personality::infiniband, .retry_stretch = 1});
    listen_for_lookups();
    look_up();
    set_cable(0, false);
    answer(server.next_event().id);
    set_cable(0, true);
    pass_time(4s);
    server.id = server.next_event().id;
    pass_time(55s);
    EXPECT_FALSE(readable(server.events->fd) || readable(client.events->fd));
    pass_time(1s);
    EXPECT_EQ(client.next_event().status, -ETIMEDOUT);
}

TEST_F(SimDatagrams, QueuePairsThatAreConnectedByHandHaveToAgree) {
    for (const auto& [lid, psn] : {std::pair<uint16_t, uint32_t>{2, 0}, {3, 0}, {2, 1}}) {
        start_over();
        start();
        from_ = create(client, IBV_QPT_RC);
        to_ = create(server, IBV_QPT_RC);
        connect_by_hand(from_, to_, lid, 0);
        connect_by_hand(to_, from_, 1, psn);
        receive(server, to_);
        ASSERT_EQ(post(client, from_, nullptr, 0), 0);
        EXPECT_EQ(client.outcome(), lid == 2 && psn == 0 ? IBV_WC_SUCCESS : IBV_WC_RETRY_EXC_ERR);
    }
}

TEST_F(SimDatagrams, RdmaCmCannotBindToAPortWithNoAddress) {
    start(with_ports({.no_ip = true}, {}));
    auto source = address(ipv4_address(0), 0);
    ASSERT_EQ(rdma_create_id(client.events, &client.id, nullptr, RDMA_PS_TCP), 0);
    EXPECT_EQ(rdma_bind_addr(client.id, as_sockaddr(source)), -1);
}

TEST(SimWithoutRdmaCm, OnlyVerbsWork) {
    reset({.rdma_cm = false});
    EXPECT_EQ(rdma_create_event_channel(), nullptr);
    EXPECT_EQ(errno, ENODEV);
    EXPECT_EQ(rdma_get_devices(nullptr), nullptr);
    ibv_device** devices = ibv_get_device_list(nullptr);
    EXPECT_NE(devices[0], nullptr);
    ibv_free_device_list(devices);
}

} // namespace
} // namespace ibx::sim
