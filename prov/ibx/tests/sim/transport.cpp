// Carries out work requests. Each is started, delivered, acknowledged or answered, and reported. These are
// separate steps, so everything that an adapter may reorder is reordered.
#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "sim/completion_queue.h"
#include "sim/queue_pair.h"

namespace ibx::sim {
namespace {

constexpr size_t kSmallestLentPayload = 4096;
constexpr uint32_t kBurstBytes = 64 << 10; // a queue pair's turn on a port with a limited rate
constexpr Span kLatestPacket = std::chrono::milliseconds(5);

ibv_wc_status fail_because(ibv_wc_status status, std::string_view rule, const std::string& explanation) {
    violation(rule, explanation);
    return status;
}

ibv_wc_status bad_local_key(const std::string& memory) {
    return fail_because(IBV_WC_LOC_PROT_ERR, "local-key", "no live local key grants access to " + memory);
}

// Applications can cause this with a wrong key, so it is an error and not a violation.
ibv_wc_status refuse_access(QueuePair& responder, ibv_event_type event = IBV_EVENT_QP_ACCESS_ERR) {
    responder.break_down(event);
    return IBV_WC_REM_ACCESS_ERR;
}

bool is_responders_error(ibv_wc_status status) {
    return status == IBV_WC_REM_ACCESS_ERR || status == IBV_WC_REM_INV_REQ_ERR ||
           status == IBV_WC_REM_OP_ERR || status == IBV_WC_RNR_RETRY_EXC_ERR;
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

void wake_at(Span time, uint32_t number) {
    run_at(time, [number] {
        if (QueuePair* pair = find_queue_pair(number)) pair->wake();
    });
}

// Where the next piece of a WRITE ends, at `most` or at the end of an earlier packet.
uint32_t end_of_piece(const Work& work, uint32_t most) {
    if (!world().config.stepped || most - work.landed <= kMtu || random_below(2) == 0) return most;
    return work.landed + (1 + random_below(packets_in(most - work.landed) - 1)) * kMtu;
}

Extents slice(const Extents& whole, size_t start, size_t end) {
    Extents part;
    size_t offset = 0;
    for (const Extent& extent : whole) {
        const size_t first = std::max(start, offset);
        const size_t last = std::min(end, offset + extent.size);
        if (first < last)
            part.push_back({extent.start + (first - offset), last - first, extent.pinned, extent.window});
        offset += extent.size;
    }
    return part;
}

// A connection manager grants a queue pair both rights. Without one, its owner has to.
bool grants(const QueuePair& responder, ibv_access_flags right) {
    return responder.id_number != 0 || is_iwarp() || (responder.remote_rights & right);
}

bool may_read(const Work& work, const QueuePair& responder) {
    return grants(responder, IBV_ACCESS_REMOTE_READ) &&
           remote_extents(responder.pd, work.remote_range(), IBV_ACCESS_REMOTE_READ).has_value();
}

// iWARP checks each packet of a WRITE by itself, so those before the first that is out of bounds land.
void land_packets_within_bounds(const Work& work, const Extents& source, const ibv_pd* domain) {
    ibv_sge range = work.remote_range();
    for (range.length = kMtu; range.length < work.size; range.length += kMtu) {
        const auto sink = remote_extents(domain, range, IBV_ACCESS_REMOTE_WRITE);
        if (!sink) return;
        const size_t start = std::max<size_t>(range.length - kMtu, work.landed);
        copy(slice(source, start, range.length), slice(*sink, start, range.length));
    }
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

// Unstepped, the order is fixed so that a later SEND or WRITE always overtakes a READ of the same doorbell.
bool QueuePair::step() {
    static constexpr std::array kStages{&QueuePair::start_next,       &QueuePair::deliver_next,
                                        &QueuePair::acknowledge_next, &QueuePair::report_next,
                                        &QueuePair::answer_read,      &QueuePair::land_late_packets};
    if (is_datagram()) return step_datagrams();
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
    sent.used += packets_in(work->size);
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
    if (on_wire.empty() || waits_for_retry()) return false;
    const auto work = on_wire.front();
    if (spend_rnr_retry(*work)) return true;
    const auto status = deliver(*work);
    if (!status) return false;
    if (state == IBV_QPS_ERR) return true;
    if (status == IBV_WC_SUCCESS && work->is_write() && work->landed < work->size) return true;
    on_wire.pop_front();
    if (status != IBV_WC_SUCCESS) {
        finish(*work, *status);
    } else if (work->is_read()) {
        unanswered_reads.push_back(work);
    } else if (!is_iwarp() && !work->injected) {
        unacknowledged.push_back(work);
    }
    return true;
}

// An acknowledgement that is on its way arrives even if the responder has stopped since. One that was lost
// has to be asked for again.
bool QueuePair::acknowledge_next() {
    if (unacknowledged.empty()) return false;
    if (acknowledgements_lost && waits_for_retry()) return false;
    const bool arrives = !std::exchange(acknowledgements_lost, false) || responder();
    finish(*pop(unacknowledged), arrives ? IBV_WC_SUCCESS : IBV_WC_RETRY_EXC_ERR);
    return true;
}

void QueuePair::take_acknowledgements(uint64_t before_sequence) {
    while (!unacknowledged.empty() && unacknowledged.front()->sequence < before_sequence) {
        pop(unacknowledged)->outcome = IBV_WC_SUCCESS;
        wake();
    }
}

void QueuePair::note_changed_path() {
    wake();
    if (!peer_adapter_ || adapter().reaches(*peer_adapter_)) return;
    acknowledgements_lost = !unacknowledged.empty();
    late_.clear();
}

void QueuePair::leave_late_packets() {
    QueuePair* peer = responder();
    if (!world().config.stepped || state != IBV_QPS_RTS || on_wire.empty() || loss_.awaits_retry) return;
    if (!peer || peer->state != IBV_QPS_RTS) return;
    for (size_t count = random_below(on_wire.size() + 1); count > 0; --count) {
        const auto work = pop(on_wire);
        if (!work->is_read() && !work->payload) {
            const auto source = local_extents(pd, work->entries, 0);
            if (!source) break;
            work->payload = gather(*source);
        }
        work->carried = count == 1 ? end_of_piece(*work, work->size) : work->size;
        peer->late_.push_back(work);
    }
    peer->peer_adapter_ = &adapter();
    if (random_below(2) == 0) return;
    peer->late_until_ = world().clock + Span(random_below(kLatestPacket.count()));
    wake_at(peer->late_until_, peer->qp_num);
}

// Nobody repeats a packet that is refused, so all that follow it are out of sequence.
bool QueuePair::land_late_packets() {
    if (late_.empty() || world().clock < late_until_) return false;
    const auto work = pop(late_);
    note_arrival(*peer_adapter_);
    if (work->needs_receive() && receives().requests.empty()) {
        late_.clear();
    } else if (work->is_send()) {
        take_send(*work, extents_of(*work->payload));
    } else if (work->is_read() && may_read(*work, *this)) {
        received.used += packets_in(work->size);
    } else if (work->is_read() || !take_write(*work, extents_of(*work->payload), work->carried)) {
        refuse_access(*this);
    }
    return true;
}

bool QueuePair::waits_for_retry() {
    if (loss_.awaits_retry) return true;
    if (!is_iwarp() && has_timeouts() && !responder()) return loss_.awaits_retry = true;
    loss_ = {};
    return false;
}

Span QueuePair::retry_wait() const {
    if (world().config.quirks.ignores_ack_timeout) return std::chrono::hours(1);
    return Span((int64_t{4096} << ack_timeout) * world().config.retry_stretch);
}

Span QueuePair::time_to_retry() const {
    if (!loss_.awaits_retry || state != IBV_QPS_RTS) return Span::max();
    return std::max(retry_wait() - loss_.waited, Span{});
}

void QueuePair::run_retry_timer(Span span) {
    if (!loss_.awaits_retry || state != IBV_QPS_RTS) return;
    loss_.waited += span;
    if (loss_.waited < retry_wait()) return;
    loss_ = {.retries = loss_.retries + 1, .waited = loss_.waited - retry_wait()};
    wake();
    if (loss_.retries <= retries) return;
    for (WorkList* list : {&unacknowledged, &unanswered_reads, &on_wire}) {
        if (!list->empty()) return finish(*pop(*list), IBV_WC_RETRY_EXC_ERR);
    }
}

// A request that arrives out of sequence makes the responder ask for what it has missed.
void QueuePair::note_doorbell() {
    if (!loss_.awaits_retry) return;
    if (world().config.soft_roce) loss_.waited = {};
    loss_.awaits_retry = !responder();
}

void QueuePair::drain_wire() {
    for (const auto& work : on_wire) work->carried = work->size;
    while (state == IBV_QPS_RTS && deliver_next()) {
    }
}

bool QueuePair::answer_read() {
    if (unanswered_reads.empty() || waits_for_retry()) return false;
    const auto work = unanswered_reads.front();
    const QueuePair* peer = responder();
    if (peer ? carry(*work, peer->adapter(), adapter()) < work->size : is_iwarp()) return false;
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
    if (!peer || peer->state == IBV_QPS_ERR || !adapter().reaches(peer->adapter())) return nullptr;
    if (id_number != 0 || is_iwarp()) return peer;
    // Without rdma_cm, nothing has checked that the two sides agree.
    if (peer->state < IBV_QPS_RTR) return has_timeouts() ? nullptr : peer;
    const bool agree =
        is_set_up_for(*peer) && peer->is_set_up_for(*this) && peer->received.first == sent.first;
    return agree ? peer : nullptr;
}

bool QueuePair::is_set_up_for(const QueuePair& peer) const {
    return peer_number == peer.qp_num && leads_to(path, peer.adapter()) && pkeys_match(pkey(), peer.pkey());
}

// Books the next burst when the last has arrived, and gives the bytes that have crossed the wire by now.
uint32_t QueuePair::carry(Work& work, Adapter& from, Adapter& to) const {
    if (!world().config.limit_rates || work.carried == work.size) return work.size;
    if (world().clock < work.burst_ends) return work.carried;
    work.carried = work.booked;
    if (const uint32_t burst = std::min(kBurstBytes, work.size - work.booked)) {
        work.booked += burst;
        work.burst_ends = from.book_transfer_to(to, burst);
        wake_at(work.burst_ends, qp_num);
    }
    return work.carried;
}

void QueuePair::note_arrival(Adapter& from) {
    const bool awaited = id_number != 0 ? !established : state == IBV_QPS_RTR;
    if (!heard_from_peer && awaited && !is_iwarp()) raise(IBV_EVENT_COMM_EST);
    heard_from_peer = true;
    peer_adapter_ = &from;
}

void QueuePair::count_bytes(size_t size) const {
    adapter().bytes_moved += size;
    peer_adapter_->bytes_moved += size;
}

// Gives no status while the work has to wait.
std::optional<ibv_wc_status> QueuePair::deliver(Work& work) {
    QueuePair* peer = responder();
    if (!peer) return is_iwarp() ? std::nullopt : std::optional(IBV_WC_RETRY_EXC_ERR);
    if (peer->state < IBV_QPS_RTR) return std::nullopt;
    peer_adapter_ = &peer->adapter();
    peer->note_arrival(adapter());
    if (work.is_read()) return deliver_read(work, *peer);
    if (work.needs_receive() && peer->receives().requests.empty()) return wait_for_receive(work, *peer);
    const uint32_t carried = carry(work, adapter(), peer->adapter());
    if (carried < work.size && (work.is_send() || carried == work.landed)) return std::nullopt;
    const auto source = source_of(work);
    if (!source) return bad_local_key("a payload");
    if (work.is_send()) return peer->take_send(work, *source);
    return peer->take_write(work, *source, end_of_piece(work, carried)) ? IBV_WC_SUCCESS
                                                                        : refuse_in_turn(*peer);
}

ibv_wc_status QueuePair::deliver_read(const Work& work, QueuePair& peer) {
    if (unanswered_reads.size() >= peer.responder_resources) {
        return fail_because(IBV_WC_REM_INV_REQ_ERR, "read-depth",
                            "more READs than the peer's responder resources");
    }
    if (!is_iwarp() && !may_read(work, peer)) return refuse_in_turn(peer);
    peer.received.used += packets_in(work.size);
    return IBV_WC_SUCCESS;
}

// The refusal queues behind the answers to earlier READs.
ibv_wc_status QueuePair::refuse_in_turn(QueuePair& peer) {
    for (const auto& read : unanswered_reads) read->carried = read->size;
    while (!is_iwarp() && answer_read()) {
    }
    return refuse_access(peer);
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
        // A vector of std::byte compares byte by byte, which dominates a run under a sanitizer.
        if (pages && std::memcmp(gather(*pages).data(), work.payload->data(), work.payload->size()) != 0) {
            violation("lent-pages", "an unsignalled payload was changed while TCP still had its pages");
        }
    }
    return extents_of(*work.payload);
}

ibv_wc_status QueuePair::take_send(const Work& work, const Extents& source) {
    Frame frame{peer_number, qp_num, gather(source)};
    if (world().frame_hook && !work.injected) world().frame_hook(frame);
    const auto receive = take_receive(*this);
    const auto sink = local_extents(srq ? srq->pd : pd, receive.entries, IBV_ACCESS_LOCAL_WRITE);
    ibv_wc_status status = IBV_WC_SUCCESS;
    if (!sink) {
        status = bad_local_key("a receive buffer");
    } else if (frame.bytes.size() > total_size(receive.entries)) {
        status = IBV_WC_LOC_LEN_ERR;
        if (!work.injected && frame.bytes.size() == work.size)
            violation("receive-size", "a SEND did not fit");
    } else {
        copy(extents_of(frame.bytes), *sink);
        if (!work.injected) received.used += packets_in(work.size);
        count_bytes(work.size);
    }
    report_receive(*this, receive.id, work, frame.bytes.size(), status);
    if (status == IBV_WC_SUCCESS) return status;
    set_state(IBV_QPS_ERR);
    return sink ? IBV_WC_REM_INV_REQ_ERR : IBV_WC_REM_OP_ERR;
}

bool QueuePair::take_write(Work& work, const Extents& source, uint32_t end) {
    const auto sink = remote_extents(pd, work.remote_range(), IBV_ACCESS_REMOTE_WRITE);
    if (!sink && is_iwarp()) land_packets_within_bounds(work, source, pd);
    if (!sink || !grants(*this, IBV_ACCESS_REMOTE_WRITE)) return false;
    copy(slice(source, work.landed, end), slice(*sink, work.landed, end));
    received.used += packets_in(end - work.landed);
    count_bytes(end - work.landed);
    work.landed = end;
    if (work.has_immediate() && end == work.size)
        report_receive(*this, take_receive(*this).id, work, work.size, IBV_WC_SUCCESS);
    return true;
}

ibv_wc_status QueuePair::fetch(const Work& work) {
    QueuePair* peer = responder();
    if (!peer) return IBV_WC_RETRY_EXC_ERR;
    const auto source = remote_extents(peer->pd, work.remote_range(), IBV_ACCESS_REMOTE_READ);
    if (!source) return refuse_access(*peer, is_iwarp() ? IBV_EVENT_QP_REQ_ERR : IBV_EVENT_QP_ACCESS_ERR);
    // On iWARP the answer to a READ arrives as a WRITE.
    const auto sink =
        local_extents(pd, work.entries, is_iwarp() ? IBV_ACCESS_REMOTE_WRITE : IBV_ACCESS_LOCAL_WRITE);
    if (!sink) return bad_local_key("the destination of a READ");
    copy(*source, *sink);
    count_bytes(work.size);
    return IBV_WC_SUCCESS;
}

// An answer or a refusal acknowledges all that came before it.
void QueuePair::finish(Work& work, ibv_wc_status status) {
    if (status != IBV_WC_RETRY_EXC_ERR) take_acknowledgements(work.sequence);
    // Soft iWARP keeps the reason for a termination to itself, so the requester sees only the stream close.
    const bool only_flushes = is_iwarp() && is_responders_error(status);
    if (only_flushes) status = IBV_WC_WR_FLUSH_ERR;
    const bool has_completion_to_come = !work.outcome && !work.injected;
    if (has_completion_to_come) work.outcome = status;
    if (status == IBV_WC_SUCCESS) return;
    if (!has_completion_to_come && !only_flushes) raise(IBV_EVENT_QP_FATAL);
    on_wire.clear();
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
    for (WorkList* list : {&unreported, &unstarted, &on_wire, &unacknowledged, &unanswered_reads, &late_})
        list->clear();
    for (const auto& receive : own_receives.requests) {
        queue_of(recv_cq).add(
            {{.wr_id = receive.id, .status = IBV_WC_WR_FLUSH_ERR, .opcode = IBV_WC_RECV, .qp_num = qp_num}});
    }
    own_receives.requests.clear();
}

// A buffer that is still taken when its queue pair is destroyed is lost.
void QueuePair::reach_last_wqe(bool was_receiving) {
    const LastWqe when = world().config.quirks.last_wqe;
    if (when == LastWqe::never) return;
    if (when == LastWqe::at_once || !was_receiving || receives().requests.empty())
        return raise(IBV_EVENT_QP_LAST_WQE_REACHED);
    run_at(world().clock + std::chrono::milliseconds(1), [number = qp_num, id = take_receive(*this).id] {
        QueuePair* pair = find_queue_pair(number);
        if (!pair) return;
        queue_of(pair->recv_cq).add({{.wr_id = id, .status = IBV_WC_WR_FLUSH_ERR, .qp_num = number}});
        pair->raise(IBV_EVENT_QP_LAST_WQE_REACHED);
    });
}

} // namespace ibx::sim
