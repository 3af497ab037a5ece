// RC queue pairs that ibv_modify_qp alone connects within one adapter, as a local copier does.
#include <utility>

#include "sim/test/rig.h"

namespace ibx::sim {
namespace {

class SimLoopback : public Rig {
protected:
    void TearDown() override {
        for (ibv_qp* pair : std::exchange(pairs_, {})) ibv_destroy_qp(pair);
        Rig::TearDown();
    }

    ibv_qp* create() {
        ibv_qp_init_attr attributes{nullptr, client.queue,      client.queue,
                                    nullptr, {kSlots, 0, 1, 0}, IBV_QPT_RC};
        return pairs_.emplace_back(ibv_create_qp(client.domain, &attributes));
    }

    void aim(ibv_qp* pair, const ibv_qp* peer, unsigned rights = kAllAccess) const {
        ibv_port_attr port{};
        ASSERT_EQ(ibv_query_port(client.domain->context, 1, &port), 0);
        ibv_qp_attr attributes{.path_mtu = port.active_mtu,
                               .dest_qp_num = peer->qp_num,
                               .qp_access_flags = rights,
                               .ah_attr = {.dlid = port.lid, .is_global = port.lid == 0, .port_num = 1},
                               .max_rd_atomic = 1,
                               .max_dest_rd_atomic = 1,
                               .port_num = 1};
        ASSERT_EQ(ibv_query_gid(client.domain->context, 1, 0, &attributes.ah_attr.grh.dgid), 0);
        for (const auto& [state, mask] :
             {std::pair{IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS},
              {IBV_QPS_RTR, IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                                IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER},
              {IBV_QPS_RTS, IBV_QP_SQ_PSN | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC |
                                IBV_QP_TIMEOUT}}) {
            attributes.qp_state = state;
            ASSERT_EQ(ibv_modify_qp(pair, &attributes, mask | IBV_QP_STATE), 0);
        }
    }

    // Moves four bytes.
    std::optional<ibv_wc_status> move(ibv_qp* pair, ibv_wr_opcode opcode, size_t local, size_t remote) {
        ibv_sge entry = client.bytes(local, 4);
        ibv_send_wr request = send(entry);
        request.opcode = opcode;
        request.wr.rdma = {client.bytes(remote, 0).addr, client.regions[0]->rkey};
        ibv_send_wr* refused = nullptr;
        EXPECT_EQ(ibv_post_send(pair, &request, &refused), 0);
        return client.outcome();
    }

    std::vector<ibv_qp*> pairs_;
};

TEST_F(SimLoopback, AQueuePairReadsAndWritesThroughItselfOrANeighbour) {
    for (const bool ethernet : {false, true}) {
        for (const bool to_itself : {true, false}) {
            start_over();
            start({.personality = Personality::infiniband, .ports = {{.ethernet = ethernet}}});
            ibv_qp* copier = create();
            ibv_qp* responder = to_itself ? copier : create();
            aim(copier, responder);
            if (!to_itself) aim(responder, copier);
            client.memory.replace(0, 4, "copy");
            EXPECT_EQ(move(copier, IBV_WR_RDMA_READ, 5, 0), IBV_WC_SUCCESS);
            EXPECT_EQ(move(copier, IBV_WR_RDMA_WRITE, 5, 10), IBV_WC_SUCCESS);
            EXPECT_EQ(client.memory.substr(0, 15), "copy.copy.copy.");
        }
    }
}

TEST_F(SimLoopback, TheResponderMustHaveBeenGivenTheRight) {
    start();
    client.memory.replace(0, 4, "copy");
    for (const auto& [opcode, other_right] : {std::pair{IBV_WR_RDMA_READ, IBV_ACCESS_REMOTE_WRITE},
                                              {IBV_WR_RDMA_WRITE, IBV_ACCESS_REMOTE_READ}}) {
        ibv_qp* copier = create();
        ibv_qp* responder = create();
        aim(copier, responder);
        aim(responder, copier, other_right);
        EXPECT_EQ(move(copier, opcode, 0, 5), IBV_WC_REM_ACCESS_ERR);
    }
    EXPECT_EQ(client.memory.substr(0, 10), "copy......");
}

} // namespace
} // namespace ibx::sim
