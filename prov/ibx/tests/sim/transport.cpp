// Carries out work requests. Each is started, delivered, answered if it is a READ, and reported. These are
// separate steps, so everything that an adapter may reorder is reordered.
#include <algorithm>
#include <array>

#include "sim/completion_queue.h"
#include "sim/queue_pair.h"

namespace ibx::sim {
namespace {

constexpr size_t kSmallestLentPayload = 4096;

ibv_wc_status fail_because(ibv_wc_status status, std::string_view rule, const std::string& explanation) {
    violation(rule, explanation);
    return status;
}

ibv_wc_status bad_local_key(const std::string& memory) {
    return fail_because(IBV_WC_LOC_PROT_ERR, "local-key", "no live local key grants access to " + memory);
}

// Applications can cause this with a wrong key, so it is an error and not a violation.
ibv_wc_status refuse_access(QueuePair& responder) {
    responder.break_down(IBV_EVENT_QP_ACCESS_ERR);
    return IBV_WC_REM_ACCESS_ERR;
}

ReceiveQueue::Request take_receive(QueuePair& pair) {
    auto& requests = pair.receives().requests;
    ReceiveQueue::Request request = std::move(requests.front());
    requests.pop_front();
    auto* shared = static_cast<SharedReceiveQueue*>(pair.srq);
    if (shared && requests.size() < shared->limit) {
        shared->limit = 0;
        context_of(pair.context).raise(IBV_EVENT_SRQ_LIMIT_REACHED, pair.srq);
    }
    return request;
}

void report_receive(QueuePair& pair, uint64_t id, const Work& work, size_t size, ibv_wc_status status) {
    ibv_wc completion{.wr_id = id, .status = status, .byte_len = static_cast<uint32_t>(size)};
    completion.opcode = work.is_send() ? IBV_WC_RECV : IBV_WC_RECV_RDMA_WITH_IMM;
    completion.qp_num = pair.qp_num;
    if (work.has_immediate()) {
        completion.imm_data = work.request.imm_data;
        completion.wc_flags = IBV_WC_WITH_IMM;
    }
    queue_of(pair.recv_cq).add({completion}, work.has(IBV_SEND_SOLICITED));
}

void note_arrival(QueuePair& responder) {
    if (!responder.heard_from_peer && !responder.established && !is_iwarp())
        responder.raise(IBV_EVENT_COMM_EST);
    responder.heard_from_peer = true;
}

std::shared_ptr<Work> pop(WorkList& list) {
    auto work = std::move(list.front());
    list.pop_front();
    return work;
}

// InfiniBand completes in order: the oldest unfinished work request gets the error, and the rest are flushed.
void blame_oldest(const WorkList& works) {
    Work* oldest = nullptr;
    for (const auto& work : works) {
        if (!oldest && work->outcome != IBV_WC_SUCCESS) oldest = work.get();
        if (!oldest || oldest == work.get()) continue;
        if (!oldest->outcome && work->outcome != IBV_WC_SUCCESS) oldest->outcome = work->outcome;
        work->outcome.reset();
    }
}

} // namespace

// Unstepped, the order is fixed so that a later SEND or WRITE always overtakes a READ of the same doorbell.
bool QueuePair::step() {
    static constexpr std::array kStages{&QueuePair::start_next, &QueuePair::deliver_next,
                                        &QueuePair::report_next, &QueuePair::answer_read};
    if (state != IBV_QPS_RTS) return false;
    const size_t first = world().config.stepped ? random_below(kStages.size()) : 0;
    for (size_t tried = 0; tried < kStages.size(); ++tried) {
        if ((this->*kStages[(first + tried) % kStages.size()])()) return true;
    }
    return false;
}

bool QueuePair::start_next() {
    if (unstarted.empty()) return false;
    const Work& next = *unstarted.front();
    if (next.has(IBV_SEND_FENCE) && reads_in_flight > 0) return false;
    if (next.is_read() && reads_in_flight >= initiator_depth) return false;
    const auto work = on_wire.emplace_back(pop(unstarted));
    reads_in_flight += work->is_read();
    if (work->is_read() || !is_iwarp()) return true;

    // iWARP is done with a SEND or WRITE once TCP has it.
    if (!work->payload) {
        const auto source = source_of(*work);
        if (source) work->payload = gather(*source);
        work->lent = !work->has(IBV_SEND_SIGNALED) && work->size >= kSmallestLentPayload;
    }
    finish(*work, work->payload ? IBV_WC_SUCCESS : bad_local_key("a payload"));
    return true;
}

bool QueuePair::deliver_next() {
    if (on_wire.empty() || loss_.awaits_retry) return false;
    if (!is_iwarp() && world().config.retry_stretch > 0 && !responder()) {
        loss_.awaits_retry = true;
        return false;
    }
    loss_ = {};
    const auto work = on_wire.front();
    if (spend_rnr_retry(*work)) return true;
    const auto status = deliver(*work);
    if (!status) return false;
    if (state == IBV_QPS_ERR) return true;
    on_wire.pop_front();
    if (work->is_read() && status == IBV_WC_SUCCESS) {
        unanswered_reads.push_back(work);
    } else {
        finish(*work, *status);
    }
    return true;
}

void QueuePair::run_retry_timer(std::chrono::nanoseconds span) {
    if (!loss_.awaits_retry || state != IBV_QPS_RTS) return;
    const std::chrono::nanoseconds wait((int64_t{4096} << ack_timeout) * world().config.retry_stretch);
    loss_.waited += span;
    if (loss_.waited < wait) return;
    loss_ = {.retries = loss_.retries + 1, .waited = loss_.waited - wait};
    if (loss_.retries > retries) return finish(*on_wire.front(), IBV_WC_RETRY_EXC_ERR);
    wake();
}

// A request that arrives out of sequence makes the responder ask for what it has missed.
void QueuePair::note_doorbell() {
    if (!loss_.awaits_retry) return;
    if (world().config.soft_roce) loss_.waited = {};
    loss_.awaits_retry = !responder();
}

void QueuePair::drain_wire() {
    while (state == IBV_QPS_RTS && deliver_next()) {
    }
}

bool QueuePair::answer_read() {
    if (unanswered_reads.empty() || (is_iwarp() && !responder())) return false;
    const auto work = unanswered_reads.front();
    const ibv_wc_status status = fetch(*work);
    if (state == IBV_QPS_ERR) return true;
    unanswered_reads.pop_front();
    --reads_in_flight;
    finish(*work, status);
    return true;
}

bool QueuePair::report_next() {
    const auto is_finished = [](const auto& work) { return work->outcome.has_value(); };
    const auto next =
        is_iwarp() ? std::find_if(unreported.begin(), unreported.end(), is_finished) : unreported.begin();
    if (next == unreported.end() || !is_finished(*next)) return false;
    report(**next, IBV_WC_SUCCESS);
    unreported.erase(next);
    return true;
}

// The peer, if packets reach it and it answers them.
QueuePair* QueuePair::responder() const {
    QueuePair* peer = find_queue_pair(peer_number);
    const bool answers =
        peer && peer->state != IBV_QPS_ERR && adapter().reachable() && peer->adapter().reachable();
    return answers ? peer : nullptr;
}

// Gives no status while the work has to wait.
std::optional<ibv_wc_status> QueuePair::deliver(Work& work) {
    QueuePair* peer = responder();
    if (!peer) return is_iwarp() ? std::nullopt : std::optional(IBV_WC_RETRY_EXC_ERR);
    if (peer->state < IBV_QPS_RTR) return std::nullopt;
    note_arrival(*peer);
    if (work.is_read()) {
        if (unanswered_reads.size() < peer->responder_resources) return IBV_WC_SUCCESS;
        return fail_because(IBV_WC_REM_INV_REQ_ERR, "read-depth",
                            "more READs than the peer's responder resources");
    }
    if (work.needs_receive() && peer->receives().requests.empty()) return wait_for_receive(work, *peer);
    const auto source = source_of(work);
    if (!source) return bad_local_key("a payload");
    return work.is_send() ? deliver_send(work, *source, *peer) : deliver_write(work, *source, *peer);
}

// A limited retry takes one step, so the receive can only come in time when delivery is stepped.
bool QueuePair::spend_rnr_retry(Work& work) {
    if (is_iwarp() || rnr_retries == kEndlessRetries || work.rnr_retries == rnr_retries) return false;
    QueuePair* peer = responder();
    if (!peer || !work.needs_receive() || !peer->receives().requests.empty()) return false;
    ++work.rnr_retries;
    return true;
}

std::optional<ibv_wc_status> QueuePair::wait_for_receive(const Work& work, QueuePair& peer) {
    if (!work.injected && (is_iwarp() || rnr_retries != kEndlessRetries)) {
        return fail_because(IBV_WC_RNR_RETRY_EXC_ERR, "no-receive", "a SEND found no receive posted");
    }
    ++world().counters.rnr_waits;
    world().counters.slow_rnr_waits += peer.rnr_timer == 0;
    peer.receives().waiting_senders.push_back(qp_num);
    return std::nullopt;
}

std::optional<Extents> QueuePair::source_of(Work& work) {
    if (!work.payload) return local_extents(pd, work.entries, 0);
    if (work.lent) {
        const auto pages = local_extents(pd, work.entries, 0);
        if (pages && gather(*pages) != *work.payload) {
            violation("lent-pages", "an unsignalled payload was changed while TCP still had its pages");
        }
    }
    return extents_of(*work.payload);
}

ibv_wc_status QueuePair::deliver_send(const Work& work, const Extents& source, QueuePair& peer) {
    Frame frame{qp_num, peer.qp_num, gather(source)};
    if (world().frame_hook && !work.injected) world().frame_hook(frame);
    const auto receive = take_receive(peer);
    const auto sink =
        local_extents(peer.srq ? peer.srq->pd : peer.pd, receive.entries, IBV_ACCESS_LOCAL_WRITE);
    ibv_wc_status status = IBV_WC_SUCCESS;
    if (!sink) {
        status = bad_local_key("a receive buffer");
    } else if (frame.bytes.size() > total_size(receive.entries)) {
        status = IBV_WC_LOC_LEN_ERR;
        if (!work.injected && frame.bytes.size() == work.size)
            violation("receive-size", "a SEND did not fit");
    } else {
        copy(extents_of(frame.bytes), *sink);
    }
    report_receive(peer, receive.id, work, frame.bytes.size(), status);
    if (status == IBV_WC_SUCCESS) return status;
    peer.set_state(IBV_QPS_ERR);
    return sink ? IBV_WC_REM_INV_REQ_ERR : IBV_WC_REM_OP_ERR;
}

ibv_wc_status QueuePair::deliver_write(const Work& work, const Extents& source, QueuePair& peer) {
    const auto sink = remote_extents(peer.pd, work.remote_range(), IBV_ACCESS_REMOTE_WRITE);
    if (!sink) {
        // The refusal queues behind the answers to earlier READs.
        while (!is_iwarp() && answer_read()) {
        }
        return refuse_access(peer);
    }
    copy(source, *sink);
    if (work.has_immediate()) report_receive(peer, take_receive(peer).id, work, work.size, IBV_WC_SUCCESS);
    return IBV_WC_SUCCESS;
}

ibv_wc_status QueuePair::fetch(const Work& work) {
    QueuePair* peer = responder();
    if (!peer) return IBV_WC_RETRY_EXC_ERR;
    const auto source = remote_extents(peer->pd, work.remote_range(), IBV_ACCESS_REMOTE_READ);
    if (!source) return refuse_access(*peer);
    // On iWARP the answer to a READ arrives as a WRITE.
    const auto sink =
        local_extents(pd, work.entries, is_iwarp() ? IBV_ACCESS_REMOTE_WRITE : IBV_ACCESS_LOCAL_WRITE);
    if (!sink) return bad_local_key("the destination of a READ");
    copy(*source, *sink);
    return IBV_WC_SUCCESS;
}

void QueuePair::finish(Work& work, ibv_wc_status status) {
    const bool has_completion_to_come = !work.outcome && !work.injected;
    if (has_completion_to_come) work.outcome = status;
    if (status == IBV_WC_SUCCESS) return;
    if (!has_completion_to_come) raise(IBV_EVENT_QP_FATAL);
    set_state(IBV_QPS_ERR);
}

void QueuePair::report(const Work& work, ibv_wc_status status) {
    if (status == IBV_WC_SUCCESS && !work.has(IBV_SEND_SIGNALED)) return;
    ibv_wc completion{.wr_id = work.request.wr_id, .status = status, .byte_len = work.size};
    completion.opcode = work.is_send() ? IBV_WC_SEND : work.is_read() ? IBV_WC_RDMA_READ : IBV_WC_RDMA_WRITE;
    completion.qp_num = qp_num;
    queue_of(send_cq).add({completion, work.sequence});
}

void QueuePair::flush() {
    if (!is_iwarp()) blame_oldest(unreported);
    for (const auto& work : unreported) report(*work, work->outcome.value_or(IBV_WC_WR_FLUSH_ERR));
    for (WorkList* list : {&unreported, &unstarted, &on_wire, &unanswered_reads}) list->clear();
    for (const auto& receive : own_receives.requests) {
        queue_of(recv_cq).add(
            {{.wr_id = receive.id, .status = IBV_WC_WR_FLUSH_ERR, .opcode = IBV_WC_RECV, .qp_num = qp_num}});
    }
    own_receives.requests.clear();
}

} // namespace ibx::sim
