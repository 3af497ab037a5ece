// Carries out the work of UD queue pairs. A datagram leaves in one step, and lands in another.
#include <utility>

#include "sim/completion_queue.h"
#include "sim/queue_pair.h"

namespace ibx::sim {
namespace {

constexpr uint64_t kMostOvertakers = 4;
constexpr Span kLongestDetour = std::chrono::milliseconds(1);

bool happens(double probability) {
    constexpr uint64_t kScale = 1 << 30;
    return probability > 0 && double(random_below(kScale)) < probability * kScale;
}

} // namespace

Datagram make_datagram(uint32_t from, const Adapter& adapter, const ibv_ah_attr& path,
                       std::vector<std::byte> bytes) {
    return {.completion = {.opcode = IBV_WC_RECV,
                           .src_qp = from,
                           .wc_flags = path.is_global ? unsigned{IBV_WC_GRH} : 0,
                           .slid = adapter.lid(),
                           .sl = path.sl},
            .grh = make_grh(adapter, path),
            .bytes = std::move(bytes)};
}

bool QueuePair::step_datagrams() {
    if (state != IBV_QPS_RTR && state != IBV_QPS_RTS) return false;
    if (world().config.stepped && random_below(2) == 0)
        return report_next() || land_datagram() || send_datagram();
    return send_datagram() || land_datagram() || report_next();
}

bool QueuePair::send_datagram() {
    if (unstarted.empty()) return false;
    const auto work = std::move(unstarted.front());
    unstarted.pop_front();
    const auto taken = std::move(work->path);
    const auto source = source_of(*work);
    if (!source) violation("local-key", "no live local key grants access to a payload");
    finish(*work, source ? IBV_WC_SUCCESS : IBV_WC_LOC_PROT_ERR);
    if (!source) return true;

    ++world().counters.datagrams;
    Frame frame{qp_num, work->request.wr.ud.remote_qpn, gather(*source)};
    if (world().datagram_hook && !world().datagram_hook(frame)) return true;
    QueuePair* receiver = find_queue_pair(frame.to);
    const DatagramFaults& faults = world().config.datagram_faults;
    if (!receiver || !receiver->admits(*this, *work, *taken) || happens(faults.loss)) return true;

    adapter().bytes_moved += work->size;
    receiver->adapter().bytes_moved += work->size;
    Datagram datagram = make_datagram(qp_num, adapter(), *taken, std::move(frame.bytes));
    datagram.solicited = work->has(IBV_SEND_SOLICITED);
    datagram.forged = datagram.bytes.size() != work->size;
    if (work->has_immediate()) {
        datagram.completion.wc_flags |= IBV_WC_WITH_IMM;
        datagram.completion.imm_data = work->request.imm_data;
    }
    if (happens(faults.duplication)) receiver->expect(datagram, happens(faults.reordering));
    receiver->expect(std::move(datagram), happens(faults.reordering));
    return true;
}

bool QueuePair::admits(const QueuePair& sender, const Work& work, const ibv_ah_attr& taken) const {
    const uint32_t named = work.request.wr.ud.remote_qkey;
    return is_datagram() && sender.adapter().reaches(adapter()) && leads_to(taken, adapter()) &&
           work.size <= adapter().shape.mtu && pkeys_match(sender.pkey(), pkey()) &&
           (named & kControlledQkey ? sender.qkey : named) == qkey;
}

// A datagram on a detour lands once a few others have, or when a little time has passed.
void QueuePair::expect(Datagram datagram, bool on_detour) {
    if (state != IBV_QPS_RTR && state != IBV_QPS_RTS) return;
    if (on_detour) {
        if (detoured_.empty()) overtakers_left_ = 1 + random_below(kMostOvertakers);
        detoured_.push_back(std::move(datagram));
        if (std::exchange(detour_timer_runs_, true)) return;
        return run_at(world().clock + kLongestDetour, [number = qp_num] {
            QueuePair* pair = find_queue_pair(number);
            if (!pair) return;
            pair->detour_timer_runs_ = false;
            pair->end_detours();
        });
    }
    arriving_.push_back(std::move(datagram));
    if (!detoured_.empty() && --overtakers_left_ == 0) end_detours();
    wake();
}

void QueuePair::end_detours() {
    arriving_.splice(arriving_.end(), detoured_);
    wake();
}

bool QueuePair::land_datagram() {
    if (arriving_.empty()) return false;
    Datagram datagram = std::move(arriving_.front());
    arriving_.pop_front();
    if (receives().requests.empty()) {
        ++world().counters.datagrams_without_receive;
        return true;
    }
    const auto receive = take_receive(*this);
    const auto sink = local_extents(srq ? srq->pd : pd, receive.entries, IBV_ACCESS_LOCAL_WRITE);
    ibv_wc& completion = datagram.completion;
    completion.wr_id = receive.id;
    completion.byte_len = datagram.grh.size() + datagram.bytes.size();
    completion.qp_num = qp_num;
    if (!sink) {
        violation("local-key", "no live local key grants access to a receive buffer");
        completion.status = IBV_WC_LOC_PROT_ERR;
    } else if (completion.byte_len > total_size(receive.entries)) {
        if (!datagram.forged) violation("receive-size", "a datagram and its GRH did not fit");
        completion.status = IBV_WC_LOC_LEN_ERR;
    } else {
        copy({{datagram.grh.data(), datagram.grh.size()}, {datagram.bytes.data(), datagram.bytes.size()}},
             *sink);
        completion.pkey_index = pkey_index;
    }
    queue_of(recv_cq).add({completion}, datagram.solicited);
    if (completion.status != IBV_WC_SUCCESS) set_state(IBV_QPS_ERR);
    return true;
}

} // namespace ibx::sim
