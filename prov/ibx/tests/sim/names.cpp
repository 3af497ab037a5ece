// Names for the values that the simulated adapter can produce.
#include <infiniband/verbs.h>
#include <rdma/rdma_cma.h>

#include <initializer_list>
#include <utility>

namespace {

const char* name_of(int value, std::initializer_list<std::pair<int, const char*>> names) {
    for (const auto& [candidate, name] : names) {
        if (candidate == value) return name;
    }
    return "unknown";
}

} // namespace

const char* ibv_wc_status_str(ibv_wc_status status) {
    return name_of(status, {{IBV_WC_SUCCESS, "success"},
                            {IBV_WC_LOC_LEN_ERR, "bad local length"},
                            {IBV_WC_LOC_PROT_ERR, "bad local key"},
                            {IBV_WC_WR_FLUSH_ERR, "flushed"},
                            {IBV_WC_REM_INV_REQ_ERR, "request refused by the peer"},
                            {IBV_WC_REM_ACCESS_ERR, "access refused by the peer"},
                            {IBV_WC_REM_OP_ERR, "failure at the peer"},
                            {IBV_WC_RETRY_EXC_ERR, "out of retries"},
                            {IBV_WC_RNR_RETRY_EXC_ERR, "out of RNR retries"}});
}

const char* ibv_event_type_str(ibv_event_type event) {
    return name_of(event, {{IBV_EVENT_CQ_ERR, "completion queue failed"},
                           {IBV_EVENT_QP_FATAL, "queue pair failed"},
                           {IBV_EVENT_QP_REQ_ERR, "bad request from the peer"},
                           {IBV_EVENT_QP_ACCESS_ERR, "bad access by the peer"},
                           {IBV_EVENT_COMM_EST, "first packet arrived"},
                           {IBV_EVENT_DEVICE_FATAL, "adapter failed"},
                           {IBV_EVENT_PORT_ACTIVE, "port up"},
                           {IBV_EVENT_PORT_ERR, "port down"},
                           {IBV_EVENT_SRQ_LIMIT_REACHED, "shared receive queue low"},
                           {IBV_EVENT_QP_LAST_WQE_REACHED, "last shared receive taken"}});
}

const char* ibv_port_state_str(ibv_port_state state) {
    return name_of(state, {{IBV_PORT_ACTIVE, "active"}, {IBV_PORT_DOWN, "down"}});
}

const char* ibv_node_type_str(ibv_node_type type) {
    return name_of(type, {{IBV_NODE_CA, "InfiniBand adapter"}, {IBV_NODE_RNIC, "iWARP adapter"}});
}

const char* rdma_event_str(rdma_cm_event_type event) {
    return name_of(event, {{RDMA_CM_EVENT_ADDR_RESOLVED, "RDMA_CM_EVENT_ADDR_RESOLVED"},
                           {RDMA_CM_EVENT_ADDR_ERROR, "RDMA_CM_EVENT_ADDR_ERROR"},
                           {RDMA_CM_EVENT_ROUTE_RESOLVED, "RDMA_CM_EVENT_ROUTE_RESOLVED"},
                           {RDMA_CM_EVENT_ROUTE_ERROR, "RDMA_CM_EVENT_ROUTE_ERROR"},
                           {RDMA_CM_EVENT_CONNECT_REQUEST, "RDMA_CM_EVENT_CONNECT_REQUEST"},
                           {RDMA_CM_EVENT_CONNECT_ERROR, "RDMA_CM_EVENT_CONNECT_ERROR"},
                           {RDMA_CM_EVENT_UNREACHABLE, "RDMA_CM_EVENT_UNREACHABLE"},
                           {RDMA_CM_EVENT_REJECTED, "RDMA_CM_EVENT_REJECTED"},
                           {RDMA_CM_EVENT_ESTABLISHED, "RDMA_CM_EVENT_ESTABLISHED"},
                           {RDMA_CM_EVENT_DISCONNECTED, "RDMA_CM_EVENT_DISCONNECTED"},
                           {RDMA_CM_EVENT_DEVICE_REMOVAL, "RDMA_CM_EVENT_DEVICE_REMOVAL"},
                           {RDMA_CM_EVENT_TIMEWAIT_EXIT, "RDMA_CM_EVENT_TIMEWAIT_EXIT"}});
}
