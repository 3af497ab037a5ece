// Names for the values that the simulated adapter can produce.
#include <infiniband/verbs.h>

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
