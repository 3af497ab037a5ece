#include "link/verbs/paths/data_path.h"

#include <algorithm>

#include "support/threads/cancellation.h"
#include "support/threads/signals.h"

namespace ibx::verbs {
namespace {

// A queue in a thread domain takes no lock, and has a doorbell register to itself.
std::shared_ptr<ibv_pd> with_thread_domain(const Adapter& adapter) {
    ibv_td_init_attr no_options{};
    ibv_td* const created = ibv_alloc_td(adapter.context(), &no_options);
    if (!created) return adapter.shared_pd();
    const std::shared_ptr<ibv_td> domain = share<ibv_dealloc_td>(created, adapter.shared_pd());
    ibv_parent_domain_init_attr parts{.pd = adapter.pd(), .td = created};
    ibv_pd* const parent = ibv_alloc_parent_domain(adapter.context(), &parts);
    return parent ? share<ibv_dealloc_pd>(parent, domain) : adapter.shared_pd();
}

// probe_limits() has seen that the two are at one address.
ibv_qp_ex* extended(ibv_qp* qp) { return reinterpret_cast<ibv_qp_ex*>(qp); }

int post_frame_plain(ibv_qp* qp, const std::byte* frame, size_t size, ibv_send_wr& prebuilt) {
    ibv_send_wr* refused;
    prebuilt.sg_list->addr = reinterpret_cast<uintptr_t>(frame);
    prebuilt.sg_list->length = size;
    return ibv_post_send(qp, &prebuilt, &refused);
}

int post_frame_extended(ibv_qp* handle, const std::byte* frame, size_t size, ibv_send_wr& /*prebuilt*/) {
    ibv_qp_ex* const qp = extended(handle);
    ibv_wr_start(qp);
    qp->wr_id = DataCalls::kFrameId;
    qp->wr_flags = IBV_SEND_INLINE;
    ibv_wr_send(qp);
    ibv_wr_set_inline_data(qp, const_cast<std::byte*>(frame), size);
    return ibv_wr_complete(qp);
}

// For a driver whose doorbell is a system call, at which pthread_cancel could act.
template <auto post, typename... Arguments>
int uncancellably(Arguments... arguments) {
    const Uncancellable uncancellable;
    return post(arguments...);
}

template <auto post, typename... Arguments>
int without_sigpipe(Arguments... arguments) {
    const NoSigpipe no_sigpipe;
    return uncancellably<post>(arguments...);
}

DataCalls plain_calls(const Adapter& adapter) {
    const ibv_context_ops& driver = adapter.context()->ops;
    DataCalls calls{driver.post_send, post_frame_plain, driver.post_srq_recv, driver.poll_cq, driver.poll_cq};
    if (adapter.is_soft_iwarp()) {
        calls.post_chain = without_sigpipe<ibv_post_send>;
        calls.post_frame = without_sigpipe<post_frame_plain>;
    } else if (adapter.posts_by_system_call()) {
        calls.post_chain = uncancellably<ibv_post_send>;
        calls.post_frame = uncancellably<post_frame_plain>;
    }
    return calls;
}

[[gnu::noinline]] void set_pieces(ibv_qp_ex* qp, const ibv_send_wr& wr) {
    if (!(wr.send_flags & IBV_SEND_INLINE)) return ibv_wr_set_sge_list(qp, wr.num_sge, wr.sg_list);
    ibv_data_buf pieces[kMaxFragments];
    std::transform(wr.sg_list, wr.sg_list + wr.num_sge, pieces, [](const ibv_sge& sge) {
        return ibv_data_buf{reinterpret_cast<void*>(sge.addr), sge.length};
    });
    ibv_wr_set_inline_data_list(qp, wr.num_sge, pieces);
}

int post_chain_extended(ibv_qp* handle, ibv_send_wr* wr, ibv_send_wr** /*bad*/) {
    ibv_qp_ex* const qp = extended(handle);
    ibv_wr_start(qp);
    for (; wr; wr = wr->next) {
        qp->wr_id = wr->wr_id;
        qp->wr_flags = wr->send_flags;
        if (wr->opcode == IBV_WR_SEND) {
            ibv_wr_send(qp);
        } else if (wr->opcode == IBV_WR_RDMA_WRITE) {
            ibv_wr_rdma_write(qp, wr->wr.rdma.rkey, wr->wr.rdma.remote_addr);
        } else {
            ibv_wr_rdma_read(qp, wr->wr.rdma.rkey, wr->wr.rdma.remote_addr);
        }
        const ibv_sge& first = *wr->sg_list;
        if (wr->num_sge != 1) {
            set_pieces(qp, *wr);
        } else if (wr->send_flags & IBV_SEND_INLINE) {
            ibv_wr_set_inline_data(qp, reinterpret_cast<void*>(first.addr), first.length);
        } else {
            ibv_wr_set_sge(qp, first.lkey, first.addr, first.length);
        }
    }
    return ibv_wr_complete(qp);
}

// A poll that has been started must be ended, even after an error.
template <bool only_one>
int poll_extended(ibv_cq* handle, int most, ibv_wc* completions) {
    auto* const cq = reinterpret_cast<ibv_cq_ex*>(handle);
    static constinit ibv_poll_cq_attr no_options{};
    int result = ibv_start_poll(cq, &no_options);
    if (result == ENOENT) return 0;
    if (result != 0) return -1;
    int count = 0;
    do {
        ibv_wc& completion = completions[count++];
        completion.wr_id = cq->wr_id;
        completion.status = cq->status;
        completion.qp_num = ibv_wc_read_qp_num(cq);
        completion.byte_len = ibv_wc_read_byte_len(cq);
    } while (!only_one && count < most && (result = ibv_next_poll(cq)) == 0);
    ibv_end_poll(cq);
    return result == 0 || result == ENOENT ? count : -1;
}

} // namespace

DataPath::DataPath(const Adapter& adapter)
    : adapter_(adapter),
      calls_(plain_calls(adapter)),
      pd_(adapter.is_mlx5() ? with_thread_domain(adapter) : adapter.shared_pd()) {}

ibv_cq_init_attr_ex DataPath::extended_cq_attr(unsigned entries, ibv_comp_channel* channel) {
    return {.cqe = entries,
            .channel = channel,
            .wc_flags = IBV_WC_EX_WITH_BYTE_LEN | IBV_WC_EX_WITH_QP_NUM,
            .comp_mask = IBV_CQ_INIT_ATTR_MASK_FLAGS,
            .flags = IBV_CREATE_CQ_ATTR_SINGLE_THREADED};
}

ibv_cq* DataPath::open_cq(unsigned entries, ibv_comp_channel* channel) {
    ibv_cq_init_attr_ex wanted = extended_cq_attr(entries, channel);
    if (ibv_cq_ex* cq = adapter_.is_mlx5() ? ibv_create_cq_ex(adapter_.context(), &wanted) : nullptr) {
        calls_.poll = poll_extended<false>;
        calls_.poll_one = poll_extended<true>;
        return ibv_cq_ex_to_cq(cq);
    }
    return ibv_create_cq(adapter_.context(), int(entries), nullptr, channel, 0);
}

std::shared_ptr<ibv_cq> DataPath::create_cq(unsigned entries,
                                            const std::shared_ptr<ibv_comp_channel>& channel) {
    channel_ = channel;
    ibv_cq* const cq = open_cq(entries, channel.get());
    if (!cq) fail_to_create("a completion queue");
    return share<ibv_destroy_cq>(cq, shared_from_this());
}

SendLimits DataPath::probe_limits(ibv_cq* cq) {
    const SendLimits limits = adapter_.probe_limits(cq);
    if (!adapter_.is_mlx5() && !adapter_.is_soft_roce()) return limits;
    const Handle<ibv_qp, ibv_destroy_qp> qp(open_qp(Adapter::qp_init_attr(limits, cq), true));
    extended_sends_ = qp && ibv_qp_to_qp_ex(qp.get()) == extended(qp.get());
    if (extended_sends_) use_extended_sends();
    return limits;
}

// Before rdma-core 64, Soft-RoCE's setters of lists miscount lengths, so its chains go the plain way.
void DataPath::use_extended_sends() {
    if (adapter_.is_soft_roce()) {
        calls_.post_frame = uncancellably<post_frame_extended>;
    } else {
        calls_.post_frame = post_frame_extended;
        calls_.post_chain = post_chain_extended;
    }
}

std::shared_ptr<ibv_srq> DataPath::create_srq(unsigned entries, const std::shared_ptr<ibv_cq>& cq) {
    ibv_srq_init_attr wanted{.attr = {.max_wr = entries, .max_sge = 1}};
    ibv_srq* const created = ibv_create_srq(pd_.get(), &wanted);
    if (!created) fail_to_create("a shared receive queue");
    std::shared_ptr<ibv_srq> srq = share<ibv_destroy_srq>(created, cq);
    adopt(created);
    return srq;
}

// Told which operations are needed, mlx5 makes a send slot of 256 bytes, and not of 448.
ibv_qp* DataPath::open_qp(const ibv_qp_init_attr& wanted, bool extended) const {
    ibv_qp_init_attr_ex all{
        .send_cq = wanted.send_cq,
        .recv_cq = wanted.recv_cq,
        .srq = wanted.srq,
        .cap = wanted.cap,
        .qp_type = wanted.qp_type,
        .comp_mask = IBV_QP_INIT_ATTR_PD | (extended ? unsigned{IBV_QP_INIT_ATTR_SEND_OPS_FLAGS} : 0),
        .pd = pd_.get(),
        .send_ops_flags = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_READ};
    return ibv_create_qp_ex(adapter_.context(), &all);
}

std::shared_ptr<ibv_qp> DataPath::create_qp(const ibv_qp_init_attr& wanted,
                                            std::shared_ptr<const void> queues) {
    Handle<ibv_qp, ibv_destroy_qp> qp(open_qp(wanted, extended_sends_));
    if (!qp) return nullptr;
    queues = adopt(qp.get(), std::move(queues));
    return share<ibv_destroy_qp>(qp.release(), std::move(queues));
}

bool DataPath::arm(ibv_cq* cq, unsigned /*events*/) noexcept { return ibv_req_notify_cq(cq, 0) == 0; }

} // namespace ibx::verbs
