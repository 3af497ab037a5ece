#include "sim/queue_pair.h"

#include <utility>

#include "sim/cm_id.h"
#include "sim/completion_queue.h"

using namespace ibx::sim;

namespace {

SharedReceiveQueue& shared_queue_of(ibv_srq* queue) { return *static_cast<SharedReceiveQueue*>(queue); }

bool queue_fits(uint32_t requests, uint32_t entries) {
    return std::cmp_less_equal(requests, limits().queue_entries) &&
           std::cmp_less_equal(entries, limits().sges);
}

bool is_valid(const ibv_pd* domain, const ibv_qp_init_attr& attributes) {
    const ibv_qp_cap& wanted = attributes.cap;
    const auto is_local = [domain](const ibv_cq* queue) {
        return queue && queue->context == domain->context;
    };
    return (attributes.qp_type == IBV_QPT_RC || attributes.qp_type == IBV_QPT_UD) &&
           is_local(attributes.send_cq) && is_local(attributes.recv_cq) &&
           queue_fits(wanted.max_send_wr, wanted.max_send_sge) &&
           wanted.max_inline_data <= limits().inline_bytes &&
           (attributes.srq || queue_fits(wanted.max_recv_wr, wanted.max_recv_sge));
}

bool has_room(const Context& context, ibv_qp_type type) {
    const int most = limits().queue_pairs_per_context;
    if (std::ssize(every_queue_pair()) >= limits().queue_pairs || (most > 0 && context.queue_pairs >= most))
        return false;
    return type != IBV_QPT_RC || !context.adapter.refuses_queue_pairs;
}

// A number has 24 bits, and 0 and 1 are the management queue pairs'.
uint32_t free_number() {
    for (;;) {
        const uint32_t number = next_number() & kPsnMask;
        if (number > 1 && !find_queue_pair(number)) return number;
    }
}

} // namespace

namespace ibx::sim {

std::map<uint32_t, QueuePair*>& every_queue_pair() { return immortal<std::map<uint32_t, QueuePair*>>(); }

QueuePair* find_queue_pair(uint32_t number) {
    const auto found = every_queue_pair().find(number);
    return found == every_queue_pair().end() ? nullptr : found->second;
}

uint32_t Psns::reported() const {
    if (is_iwarp()) return 0;
    return (first + (world().config.reports_psn ? used : 0)) & kPsnMask;
}

void ReceiveQueue::wake_senders() {
    for (const uint32_t number : std::exchange(waiting_senders, {})) {
        if (QueuePair* sender = find_queue_pair(number)) sender->wake();
    }
}

void QueuePair::set_state(ibv_qp_state next) {
    if (state == IBV_QPS_ERR) return;
    if (next == IBV_QPS_ERR) leave_late_packets();
    const bool was_receiving = std::exchange(state, next) >= IBV_QPS_RTR;
    if (QueuePair* peer = find_queue_pair(peer_number)) peer->wake();
    if (state != IBV_QPS_ERR) return;
    flush();
    if (is_iwarp()) {
        close_stream_of(id_number);
    } else if (srq) {
        reach_last_wqe(was_receiving);
    }
}

int attributes_needed_for(ibv_qp_type type, ibv_qp_state state) {
    if (type == IBV_QPT_UD) {
        if (state == IBV_QPS_INIT) return IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY;
        return state == IBV_QPS_RTR ? IBV_QP_STATE : IBV_QP_STATE | IBV_QP_SQ_PSN;
    }
    if (state == IBV_QPS_INIT) return IBV_QP_STATE | IBV_QP_ACCESS_FLAGS | IBV_QP_PKEY_INDEX | IBV_QP_PORT;
    if (is_iwarp()) return IBV_QP_PORT;
    if (state == IBV_QPS_RTR) {
        return IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
               IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
    }
    return IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC |
           IBV_QP_TIMEOUT;
}

// On iWARP the connection manager makes the later steps itself.
int QueuePair::move_on(ibv_qp_state next, const ibv_qp_attr& attributes, int mask) {
    if (next == IBV_QPS_RESET && mask == IBV_QP_STATE && is_datagram()) {
        set_state(IBV_QPS_ERR);
        state = IBV_QPS_RESET;
        return 0;
    }
    const bool in_order = next == state + 1 || (next == IBV_QPS_INIT && state == next);
    if (!in_order || next > (is_iwarp() ? IBV_QPS_INIT : IBV_QPS_RTS) ||
        mask != attributes_needed_for(qp_type, next))
        return EINVAL;
    if (std::max(attributes.max_dest_rd_atomic, attributes.max_rd_atomic) > limits().read_depth)
        return EINVAL;
    if (next == IBV_QPS_INIT) {
        if (attributes.port_num != kPort || attributes.pkey_index >= adapter().shape.pkeys.size())
            return EINVAL;
        if (is_datagram() && (attributes.qkey & kControlledQkey)) return EPERM;
        pkey_index = attributes.pkey_index;
        qkey = attributes.qkey;
        remote_rights = attributes.qp_access_flags;
    } else if (next == IBV_QPS_RTR && !is_datagram()) {
        if (const int error = path_error(adapter(), attributes.ah_attr)) return error;
        path = attributes.ah_attr;
        peer_number = attributes.dest_qp_num;
        received.first = attributes.rq_psn;
        responder_resources = attributes.max_dest_rd_atomic;
        rnr_timer = attributes.min_rnr_timer;
        service_level = attributes.ah_attr.sl;
        if (path.grh.traffic_class != 0) type_of_service = path.grh.traffic_class;
    } else if (next == IBV_QPS_RTS) {
        sent.first = attributes.sq_psn;
        initiator_depth = attributes.max_rd_atomic;
        rnr_retries = attributes.rnr_retry;
        retries = attributes.retry_cnt;
        ack_timeout = attributes.timeout;
    }
    set_state(next);
    return 0;
}

void QueuePair::break_down(ibv_event_type event) {
    if (state != IBV_QPS_ERR) raise(event);
    set_state(IBV_QPS_ERR);
}

QueuePair* create_queue_pair(std::string_view call, ibv_pd* domain, ibv_qp_init_attr& attributes) {
    if (const int error = creation_error(call, domain->context)) return null_with(error);
    if (!is_valid(domain, attributes)) return null_with(EINVAL);
    if (attributes.qp_type == IBV_QPT_UD && !has_datagrams()) return null_with(EOPNOTSUPP);
    if (!has_room(context_of(domain->context), attributes.qp_type)) return null_with(ENOMEM);

    auto* pair = new QueuePair;
    static_cast<ibv_qp&>(*pair) = {.context = domain->context,
                                   .qp_context = attributes.qp_context,
                                   .pd = domain,
                                   .send_cq = attributes.send_cq,
                                   .recv_cq = attributes.recv_cq,
                                   .srq = attributes.srq,
                                   .qp_num = free_number(),
                                   .state = IBV_QPS_RESET,
                                   .qp_type = attributes.qp_type};
    pair->capacities = attributes.cap;
    pair->signals_all = attributes.sq_sig_all;
    pair->own_receives = {attributes.cap.max_recv_wr, attributes.cap.max_recv_sge};
    every_queue_pair()[pair->qp_num] = pair;
    ++users_of(domain);
    ++queue_of(pair->send_cq).users;
    ++queue_of(pair->recv_cq).users;
    if (pair->srq) ++shared_queue_of(pair->srq).users;
    ++context_of(pair->context).queue_pairs;
    ++world().live.queue_pairs;
    return pair;
}

void destroy_queue_pair(QueuePair* pair) {
    pair->leave_late_packets();
    every_queue_pair().erase(pair->qp_num);
    pair->state = IBV_QPS_ERR;
    context_of(pair->context).forget_events_of(static_cast<ibv_qp*>(pair));
    if (QueuePair* peer = find_queue_pair(pair->peer_number)) peer->wake();
    if (is_iwarp()) close_stream_of(pair->id_number);
    pair->fetched.await("ibv_destroy_qp");
    for (ibv_cq* queue : {pair->send_cq, pair->recv_cq}) {
        --queue_of(queue).users;
        // Drivers differ in this, so the personalities do. A purged entry may have named a shared receive.
        if (is_iwarp()) continue;
        queue_of(queue).entries.remove_if(
            [pair](const CompletionQueue::Entry& entry) { return entry.completion.qp_num == pair->qp_num; });
    }
    if (pair->srq) --shared_queue_of(pair->srq).users;
    --users_of(pair->pd);
    --context_of(pair->context).queue_pairs;
    --world().live.queue_pairs;
    delete pair;
}

} // namespace ibx::sim

ibv_qp* ibv_create_qp(ibv_pd* domain, ibv_qp_init_attr* attributes) {
    const Call call;
    return create_queue_pair(__func__, domain, *attributes);
}

// The simulated adapter has the plain verbs alone.
ibv_qp_ex* ibv_qp_to_qp_ex(ibv_qp* /*pair*/) { return nullptr; }

int ibv_destroy_qp(ibv_qp* pair) {
    const Call call;
    CmId* id = find_id(pair_of(pair).id_number);
    if (id && id->qp) {
        violation("destroy-order", "a queue pair from rdma_create_qp needs rdma_destroy_qp");
        id->qp = nullptr;
    } else if (id) {
        await_answer(*id);
    }
    destroy_queue_pair(&pair_of(pair));
    return 0;
}

int ibv_modify_qp(ibv_qp* pair, ibv_qp_attr* attributes, int mask) {
    const Call call;
    const ibv_qp_state next = (mask & IBV_QP_STATE) ? attributes->qp_state : pair->state;
    if (mask == IBV_QP_STATE && next == IBV_QPS_ERR) {
        if (world().call_to_fail == kStopQueuePair && fault_strikes(kStopQueuePair)) return errno = ENOMEM;
        write_to_socket();
        pair_of(pair).set_state(IBV_QPS_ERR);
        return 0;
    }
    if (const int error = creation_error(__func__, pair->context)) return errno = error;
    return errno = pair_of(pair).move_on(next, *attributes, mask);
}

int ibv_query_qp(ibv_qp* handle, ibv_qp_attr* attributes, int /*mask*/, ibv_qp_init_attr* initial) {
    const Call call;
    if (const int error = creation_error(__func__, handle->context)) return errno = error;
    const QueuePair& pair = pair_of(handle);
    *attributes = {.qp_state = pair.state,
                   .cur_qp_state = pair.state,
                   .path_mtu = IBV_MTU_4096,
                   .qkey = pair.qkey,
                   .rq_psn = pair.received.reported(),
                   .sq_psn = pair.sent.reported(),
                   .dest_qp_num = pair.peer_number,
                   .cap = pair.capacities,
                   .ah_attr = pair.path,
                   .pkey_index = pair.pkey_index,
                   .max_rd_atomic = pair.initiator_depth,
                   .max_dest_rd_atomic = pair.responder_resources,
                   .min_rnr_timer = pair.rnr_timer,
                   .port_num = kPort,
                   .rnr_retry = pair.rnr_retries};
    *initial = {pair.qp_context, pair.send_cq, pair.recv_cq,    pair.srq,
                pair.capacities, pair.qp_type, pair.signals_all};
    return 0;
}

ibv_srq* ibv_create_srq(ibv_pd* domain, ibv_srq_init_attr* attributes) {
    const Call call;
    if (const int error = creation_error(__func__, domain->context)) return null_with(error);
    if (!limits().shared_receive_queues) return null_with(EOPNOTSUPP);
    const ibv_srq_attr& wanted = attributes->attr;
    if (!queue_fits(wanted.max_wr, wanted.max_sge)) return null_with(EINVAL);
    ++users_of(domain);
    ++world().live.shared_receive_queues;
    return new SharedReceiveQueue{{domain->context, attributes->srq_context, domain},
                                  {wanted.max_wr, wanted.max_sge}};
}

int ibv_modify_srq(ibv_srq* handle, ibv_srq_attr* attributes, int mask) {
    const Call call;
    if (const int error = creation_error(__func__, handle->context)) return errno = error;
    SharedReceiveQueue& queue = shared_queue_of(handle);
    if (mask != IBV_SRQ_LIMIT || attributes->srq_limit > queue.receives.capacity) return errno = EINVAL;
    queue.limit = attributes->srq_limit;
    return 0;
}

int ibv_destroy_srq(ibv_srq* handle) {
    const Call call;
    SharedReceiveQueue* queue = &shared_queue_of(handle);
    if (queue->users > 0) {
        violation("destroy-order", "a shared receive queue still has a queue pair");
        return errno = EBUSY;
    }
    context_of(queue->context).forget_events_of(handle);
    queue->fetched.await(__func__);
    --users_of(queue->pd);
    --world().live.shared_receive_queues;
    delete queue;
    return 0;
}
