// Checks and queues work requests.
#include <utility>

#include "sim/queue_pair.h"

namespace ibx::sim {
namespace {

int refuse(int error, std::string_view rule, const std::string& explanation) {
    violation(rule, explanation);
    return error;
}

// Drivers disagree on the sign, so the personalities do.
int signed_as_driver(int error) { return is_iwarp() ? -error : error; }

int check_opcode(const QueuePair& pair, const Work& work) {
    if (work.request.opcode > IBV_WR_RDMA_READ)
        return refuse(EINVAL, "opcode", "no atomics or memory windows");
    if (is_iwarp() && work.has_immediate()) return refuse(EINVAL, "opcode", "iWARP has no immediate data");
    if (!work.is_read()) return 0;
    if (work.has(IBV_SEND_INLINE)) return refuse(EINVAL, "inline-limit", "a READ cannot be inline");
    if (work.request.num_sge > limits().read_sges)
        return refuse(EINVAL, "sge-limit", "a READ is past max_sge_rd");
    if (is_iwarp() && work.has(IBV_SEND_FENCE))
        return refuse(EINVAL, "fenced-read", "iWARP fails a fenced READ");
    if (pair.state == IBV_QPS_RTS && pair.initiator_depth == 0) {
        return refuse(EINVAL, "read-depth", "a READ was posted with an initiator depth of 0");
    }
    return 0;
}

int check_size(const QueuePair& pair, const Work& work) {
    const size_t size = total_size(work.entries);
    if (work.entries.size() > pair.capacities.max_send_sge) {
        return refuse(EINVAL, "sge-limit", "a work request has more entries than max_send_sge");
    }
    if (work.has(IBV_SEND_INLINE) && size > pair.capacities.max_inline_data) {
        return refuse(EINVAL, "inline-limit", std::to_string(size) + " bytes are past max_inline_data");
    }
    if (size > limits().message_bytes) {
        return refuse(EINVAL, "message-size", std::to_string(size) + " bytes are past the port's max_msg_sz");
    }
    return 0;
}

int check_datagram(const QueuePair& pair, const Work& work) {
    if (!pair.is_datagram()) return 0;
    if (!work.is_send()) return refuse(EINVAL, "opcode", "a UD queue pair can only SEND");
    if (!work.path) return refuse(EINVAL, "address-handle", "a datagram needs a live one of its own domain");
    if (total_size(work.entries) > pair.adapter().shape.mtu)
        return refuse(EINVAL, "message-size", "a datagram is past the port's MTU");
    return 0;
}

int check_queue(const QueuePair& pair, const Work& work) {
    if (pair.state < IBV_QPS_RTS) return refuse(EINVAL, "qp-state", "a send was posted before connecting");
    const bool working = pair.state == IBV_QPS_RTS;
    if (working && is_iwarp() && !pair.connector && !pair.heard_from_peer) {
        return refuse(EINVAL, "connector-first", "on iWARP the side that connects must send first");
    }
    const uint64_t slots_used = pair.sends_posted - pair.sends_retired + 1;
    if (slots_used > pair.capacities.max_send_wr) {
        return refuse(ENOMEM, "send-slots", "the send queue is full; only polling a completion frees slots");
    }
    const bool completion_due = work.has(IBV_SEND_SIGNALED) || pair.last_signalled > pair.sends_retired;
    if (working && slots_used == pair.capacities.max_send_wr && !completion_due) {
        return refuse(ENOMEM, "send-slots", "the send queue would fill up with no signalled work request");
    }
    return 0;
}

void count(const Work& work) {
    Counters& counters = world().counters;
    ++counters.work_requests;
    counters.signalled += work.has(IBV_SEND_SIGNALED);
    counters.inlined += work.has(IBV_SEND_INLINE);
    ++(work.is_send() ? counters.sends : work.is_read() ? counters.reads : counters.writes);
    if (!work.is_send()) counters.rdma_bytes += work.size;
}

std::vector<std::byte> inline_payload(const Work& work) {
    Extents source;
    for (const ibv_sge& entry : work.entries)
        source.push_back({reinterpret_cast<std::byte*>(entry.addr), entry.length});
    return gather(source);
}

int enqueue(QueuePair& pair, const ibv_send_wr& request) {
    if (fault_strikes("ibv_post_send")) return ENOMEM;
    const auto work =
        std::make_shared<Work>(Work{request, {request.sg_list, request.sg_list + request.num_sge}});
    if (pair.signals_all) work->request.send_flags |= IBV_SEND_SIGNALED;
    if (world().config.quirks.no_inline) work->request.send_flags &= ~IBV_SEND_INLINE;
    if (pair.is_datagram()) work->path = path_of(request.wr.ud.ah, pair.pd);
    for (const auto check : {check_datagram, check_opcode, check_size, check_queue}) {
        if (const int error = check(pair, *work)) return error;
    }
    work->size = total_size(work->entries);
    work->sequence = ++pair.sends_posted;
    if (work->has(IBV_SEND_INLINE)) work->payload = inline_payload(*work);
    if (work->has(IBV_SEND_SIGNALED)) {
        pair.last_signalled = work->sequence;
        pair.unsignalled_tail = 0;
    } else if (!work->has(IBV_SEND_INLINE)) {
        ++pair.unsignalled_tail;
    }
    count(*work);
    pair.unreported.push_back(work);
    pair.unstarted.push_back(work);
    return 0;
}

int enqueue(std::string_view call, ReceiveQueue& queue, const ibv_recv_wr& request) {
    if (fault_strikes(call)) return ENOMEM;
    if (std::cmp_greater(request.num_sge, queue.most_entries) || (is_iwarp() && request.num_sge == 0)) {
        return refuse(EINVAL, "sge-limit", "a receive has " + std::to_string(request.num_sge) + " entries");
    }
    if (queue.requests.size() >= queue.capacity)
        return refuse(ENOMEM, "receive-slots", "the receive queue is full");
    queue.requests.push_back({request.wr_id, {request.sg_list, request.sg_list + request.num_sge}});
    queue.wake_senders();
    ++world().counters.receives_posted;
    return 0;
}

int enqueue_chain(std::string_view call, ReceiveQueue& queue, ibv_recv_wr* chain, ibv_recv_wr** refused) {
    for (; chain; chain = chain->next) {
        if (const int error = enqueue(call, queue, *chain)) {
            *refused = chain;
            return signed_as_driver(error);
        }
    }
    return 0;
}

// iWARP never completes what is posted after an error.
void flush_late_posts(QueuePair& pair) {
    if (pair.state == IBV_QPS_ERR && !is_iwarp()) pair.flush();
}

} // namespace

int post_send(ibv_qp* handle, ibv_send_wr* chain, ibv_send_wr** refused) {
    const Call call;
    QueuePair& pair = pair_of(handle);
    ++world().counters.doorbells;
    world().counters.chains += chain->next != nullptr;
    int error = 0;
    while (chain && (error = enqueue(pair, *chain)) == 0) chain = chain->next;
    if (error == 0 && is_iwarp() && fault_strikes("doorbell")) error = EIO;
    if (error != 0) *refused = chain;
    flush_late_posts(pair);
    write_to_socket();
    pair.note_doorbell();
    pair.wake();
    return signed_as_driver(error);
}

int post_receive(ibv_qp* handle, ibv_recv_wr* chain, ibv_recv_wr** refused) {
    const Call call;
    QueuePair& pair = pair_of(handle);
    if (pair.srq || pair.state == IBV_QPS_RESET) {
        *refused = chain;
        return refuse(EINVAL, "qp-state", "this queue pair takes no receives");
    }
    const int error = enqueue_chain("ibv_post_recv", pair.own_receives, chain, refused);
    flush_late_posts(pair);
    return error;
}

int post_shared_receive(ibv_srq* queue, ibv_recv_wr* chain, ibv_recv_wr** refused) {
    const Call call;
    return enqueue_chain("ibv_post_srq_recv", static_cast<SharedReceiveQueue*>(queue)->receives, chain,
                         refused);
}

} // namespace ibx::sim
