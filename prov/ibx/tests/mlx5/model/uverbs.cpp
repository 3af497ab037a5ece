// The kernel's side of /dev/infiniband/uverbsN, by the write() interface. The simulated adapter holds the
// objects and their rules.
#include <rdma/ib_user_verbs.h>
#include <sys/mman.h>

#include "mlx5/model/engine.h"
#include "sim/device.h"

namespace ibx::mlx5_model {
namespace {

using Command = std::span<const std::byte>;

// The driver maps its doorbell pages from the device file, so that is a sparse file with room for them all.
constexpr off_t kDoorbellSpace = 1 << 30;
constexpr uint32_t kMellanox = 0x02c9;
constexpr uint32_t kConnectX6 = 0x101b;
constexpr uint32_t kSharedBlueFlameRegister = 5;

// A response has the common part first, and then the driver's own.
template <typename Common, typename... Own>
int respond(uint64_t address, const Common& common, const Own&... own) {
    std::memcpy(pointer_to<std::byte>(address), &common, sizeof common);
    (std::memcpy(pointer_to<std::byte>(address + sizeof common), &own, sizeof own), ...);
    return 0;
}

// A test can have the adapter pass for another vendor's.
uint32_t vendor_id() {
    const char* other = std::getenv("IBX_SIM_VENDOR");
    return other ? std::stoul(other, nullptr, 0) : kMellanox;
}

Subject* subject_of(const ibv_async_event& event) {
    switch (event.event_type) {
        case IBV_EVENT_PORT_ACTIVE:
        case IBV_EVENT_PORT_ERR:
        case IBV_EVENT_DEVICE_FATAL:
            return nullptr;
        case IBV_EVENT_CQ_ERR:
            return static_cast<Subject*>(event.element.cq->cq_context);
        case IBV_EVENT_SRQ_LIMIT_REACHED:
            return static_cast<Subject*>(event.element.srq->srq_context);
        default:
            return static_cast<Subject*>(event.element.qp->qp_context);
    }
}

class AsyncEvents final : public File {
public:
    explicit AsyncEvents(std::shared_ptr<ibv_context> context) : context_(std::move(context)) {}

    int read(void* result) override {
        ibv_async_event event;
        if (!is_readable(context_->async_fd)) return EAGAIN;
        if (ibv_get_async_event(context_.get(), &event) != 0) return errno;
        ibv_ack_async_event(&event);
        Subject* const subject = subject_of(event);
        if (subject) ++subject->events_reported;
        *static_cast<ib_uverbs_async_event_desc*>(result) = {subject ? subject->user_handle : sim::kPort,
                                                             event.event_type};
        return 0;
    }

private:
    std::shared_ptr<ibv_context> context_;
};

class Uverbs final : public File {
public:
    explicit Uverbs(ibv_context* context) : context_(context, ibv_close_device) {}

    // Without the other extended commands, the driver makes do with these.
    int write(Command command) override {
        static const auto& kCommands = *new std::map<uint32_t, int (Uverbs::*)(Command)>{
            {IB_USER_VERBS_CMD_GET_CONTEXT, &Uverbs::get_context},
            {IB_USER_VERBS_CMD_QUERY_DEVICE, &Uverbs::query_device},
            {IB_USER_VERBS_CMD_QUERY_PORT, &Uverbs::query_port},
            {IB_USER_VERBS_CMD_ALLOC_PD, &Uverbs::alloc_pd},
            {IB_USER_VERBS_CMD_DEALLOC_PD, &Uverbs::dealloc_pd},
            {IB_USER_VERBS_CMD_REG_MR, &Uverbs::reg_mr},
            {IB_USER_VERBS_CMD_DEREG_MR, &Uverbs::dereg_mr},
            {IB_USER_VERBS_CMD_CREATE_COMP_CHANNEL, &Uverbs::create_channel},
            {IB_USER_VERBS_CMD_CREATE_CQ, &Uverbs::create_cq},
            {IB_USER_VERBS_CMD_FLAG_EXTENDED | IB_USER_VERBS_EX_CMD_CREATE_CQ, &Uverbs::create_cq_with_flags},
            {IB_USER_VERBS_CMD_RESIZE_CQ, &Uverbs::resize_cq},
            {IB_USER_VERBS_CMD_DESTROY_CQ, &Uverbs::destroy_cq},
            {IB_USER_VERBS_CMD_CREATE_SRQ, &Uverbs::create_srq},
            {IB_USER_VERBS_CMD_MODIFY_SRQ, &Uverbs::modify_srq},
            {IB_USER_VERBS_CMD_DESTROY_SRQ, &Uverbs::destroy_srq},
            {IB_USER_VERBS_CMD_CREATE_QP, &Uverbs::create_qp},
            {IB_USER_VERBS_CMD_MODIFY_QP, &Uverbs::modify_qp},
            {IB_USER_VERBS_CMD_QUERY_QP, &Uverbs::query_qp},
            {IB_USER_VERBS_CMD_DESTROY_QP, &Uverbs::destroy_qp}};
        const auto found = kCommands.find(take<ib_uverbs_cmd_hdr>(command).command);
        return found == kCommands.end() ? EOPNOTSUPP : (this->*found->second)(command);
    }

private:
    auto& add(auto& queues, uint64_t user_handle, const auto&... parts) {
        auto& added = queues.try_emplace(++last_handle_, parts...).first->second;
        added.user_handle = user_handle;
        return added;
    }

    Cq* add_cq(const auto& wanted, const mlx5_ib_create_cq& shape) {
        ibv_cq* const simulated = ibv_create_cq(context_.get(), int(wanted.cqe), nullptr, nullptr, 0);
        const auto channel = std::static_pointer_cast<CompletionChannel>(file_at(wanted.comp_channel));
        return simulated ? &add(cqs_, wanted.user_handle, simulated, shape, channel) : nullptr;
    }

    int get_context(Command command) {
        const int events = install_copy(context_->async_fd, std::make_shared<AsyncEvents>(context_));
        if (events < 0) return errno;
        return respond(take<ib_uverbs_get_context>(command).response,
                       ib_uverbs_get_context_resp{.async_fd = uint32_t(events), .num_comp_vectors = 1},
                       mlx5_ib_alloc_ucontext_resp{.qp_tab_size = uint32_t(sim::limits().queue_pairs),
                                                   .bf_reg_size = 512,
                                                   .tot_bfregs = 16,
                                                   .cache_line_size = 64,
                                                   .max_sq_desc_sz = kLargestWqe,
                                                   .max_rq_desc_sz = 512,
                                                   .max_send_wqebb = kLongestQueue,
                                                   .max_recv_wr = kLongestQueue,
                                                   .max_srq_recv_wr = kLongestQueue,
                                                   .num_ports = 1,
                                                   .cqe_version = 1,
                                                   .log_uar_size = 12,
                                                   .num_uars_per_page = 1,
                                                   .num_dyn_bfregs = 1024});
    }

    int query_device(Command command) {
        ibv_device_attr from{};
        if (const int error = ibv_query_device(context_.get(), &from)) return error;
        return respond(take<ib_uverbs_query_device>(command).response,
                       ib_uverbs_query_device_resp{.node_guid = from.node_guid,
                                                   .sys_image_guid = from.node_guid,
                                                   .max_mr_size = from.max_mr_size,
                                                   .page_size_cap = from.page_size_cap,
                                                   .vendor_id = vendor_id(),
                                                   .vendor_part_id = kConnectX6,
                                                   .max_qp = uint32_t(from.max_qp),
                                                   .max_qp_wr = uint32_t(from.max_qp_wr),
                                                   .device_cap_flags = from.device_cap_flags,
                                                   .max_sge = uint32_t(from.max_sge),
                                                   .max_sge_rd = uint32_t(from.max_sge_rd),
                                                   .max_cq = uint32_t(from.max_cq),
                                                   .max_cqe = uint32_t(from.max_cqe),
                                                   .max_mr = uint32_t(from.max_mr),
                                                   .max_pd = uint32_t(from.max_pd),
                                                   .max_qp_rd_atom = uint32_t(from.max_qp_rd_atom),
                                                   .max_res_rd_atom = uint32_t(from.max_res_rd_atom),
                                                   .max_qp_init_rd_atom = uint32_t(from.max_qp_init_rd_atom),
                                                   .max_srq = uint32_t(from.max_srq),
                                                   .max_srq_wr = uint32_t(from.max_srq_wr - 1),
                                                   .max_srq_sge = uint32_t(from.max_srq_sge),
                                                   .max_pkeys = 1,
                                                   .phys_port_cnt = from.phys_port_cnt});
    }

    int query_port(Command command) {
        const auto query = take<ib_uverbs_query_port>(command);
        ibv_port_attr from{};
        if (const int error = ibv_query_port(context_.get(), query.port_num, &from)) return error;
        return respond(query.response, ib_uverbs_query_port_resp{.max_msg_sz = from.max_msg_sz,
                                                                 .gid_tbl_len = 1,
                                                                 .pkey_tbl_len = 1,
                                                                 .lid = from.lid,
                                                                 .state = uint8_t(from.state),
                                                                 .max_mtu = uint8_t(from.max_mtu),
                                                                 .active_mtu = uint8_t(from.active_mtu),
                                                                 .active_width = from.active_width,
                                                                 .active_speed = from.active_speed,
                                                                 .phys_state = from.phys_state,
                                                                 .link_layer = from.link_layer});
    }

    int alloc_pd(Command command) {
        ibv_pd* const domain = ibv_alloc_pd(context_.get());
        if (!domain) return errno;
        domains_[++last_handle_].reset(domain);
        return respond(take<ib_uverbs_alloc_pd>(command).response, ib_uverbs_alloc_pd_resp{last_handle_},
                       mlx5_ib_alloc_pd_resp{last_handle_});
    }

    int dealloc_pd(Command command) {
        return domains_.erase(take<ib_uverbs_dealloc_pd>(command).pd_handle) ? 0 : EINVAL;
    }

    int reg_mr(Command command) {
        const auto wanted = take<ib_uverbs_reg_mr>(command);
        ibv_mr* const region =
            ibv_reg_mr_iova2(domains_.at(wanted.pd_handle).get(), pointer_to<void>(wanted.start),
                             wanted.length, wanted.hca_va, wanted.access_flags);
        if (!region) return errno;
        regions_[++last_handle_].reset(region);
        return respond(wanted.response, ib_uverbs_reg_mr_resp{last_handle_, region->lkey, region->rkey});
    }

    int dereg_mr(Command command) {
        return regions_.erase(take<ib_uverbs_dereg_mr>(command).mr_handle) ? 0 : EINVAL;
    }

    int create_channel(Command command) {
        const auto channel = std::make_shared<CompletionChannel>();
        const int fd = install_copy(channel->events.descriptor(), channel);
        if (fd < 0) return errno;
        return respond(take<ib_uverbs_create_comp_channel>(command).response,
                       ib_uverbs_create_comp_channel_resp{uint32_t(fd)});
    }

    int create_cq(Command command) {
        const auto wanted = take<ib_uverbs_create_cq>(command);
        const Cq* const cq = add_cq(wanted, take<mlx5_ib_create_cq>(command));
        if (!cq) return errno;
        return respond(wanted.response, ib_uverbs_create_cq_resp{last_handle_, wanted.cqe},
                       mlx5_ib_create_cq_resp{cq->simulated()->handle});
    }

    int create_cq_with_flags(Command command) {
        const uint64_t response = take<ib_uverbs_ex_cmd_hdr>(command).response;
        const auto wanted = take<ib_uverbs_ex_create_cq>(command);
        Cq* const cq = add_cq(wanted, take<mlx5_ib_create_cq>(command));
        if (!cq) return errno;
        cq->ignores_overrun = wanted.flags & IB_UVERBS_CQ_FLAGS_IGNORE_OVERRUN;
        return respond(response, ib_uverbs_ex_create_cq_resp{{last_handle_, wanted.cqe}},
                       mlx5_ib_create_cq_resp{cq->simulated()->handle});
    }

    int resize_cq(Command command) {
        const auto wanted = take<ib_uverbs_resize_cq>(command);
        auto* const ring = pointer_to<std::byte>(take<mlx5_ib_resize_cq>(command).buf_addr);
        if (const int error = cqs_.at(wanted.cq_handle).resize(wanted.cqe, ring)) return error;
        return respond(wanted.response, ib_uverbs_resize_cq_resp{wanted.cqe});
    }

    int destroy_cq(Command command) {
        const auto named = take<ib_uverbs_destroy_cq>(command);
        const auto cq = cqs_.extract(named.cq_handle);
        return respond(named.response,
                       ib_uverbs_destroy_cq_resp{cq.mapped().wakeups_reported, cq.mapped().events_reported});
    }

    int create_srq(Command command) {
        const auto wanted = take<ib_uverbs_create_srq>(command);
        ibv_srq_init_attr attributes{.attr = {wanted.max_wr, wanted.max_sge}};
        ibv_srq* const simulated = ibv_create_srq(domains_.at(wanted.pd_handle).get(), &attributes);
        if (!simulated) return errno;
        add(srqs_, wanted.user_handle, simulated, take<mlx5_ib_create_srq>(command), wanted.max_wr + 1,
            wanted.max_sge);
        return respond(wanted.response,
                       ib_uverbs_create_srq_resp{last_handle_, wanted.max_wr, wanted.max_sge},
                       mlx5_ib_create_srq_resp{last_handle_});
    }

    int modify_srq(Command command) {
        const auto wanted = take<ib_uverbs_modify_srq>(command);
        ibv_srq_attr attributes{.max_wr = wanted.max_wr, .srq_limit = wanted.srq_limit};
        return ibv_modify_srq(srqs_.at(wanted.srq_handle).simulated(), &attributes, int(wanted.attr_mask));
    }

    int destroy_srq(Command command) {
        const auto named = take<ib_uverbs_destroy_srq>(command);
        return respond(named.response,
                       ib_uverbs_destroy_srq_resp{srqs_.extract(named.srq_handle).mapped().events_reported});
    }

    // The rings bound the queues, and not the capacities that the caller asked for.
    int create_qp(Command command) {
        const auto wanted = take<ib_uverbs_create_qp>(command);
        const auto shape = take<mlx5_ib_create_qp>(command);
        const auto most_entries = uint32_t(sim::limits().sges);
        ibv_qp_init_attr attributes{
            .send_cq = cqs_.at(wanted.send_cq_handle).simulated(),
            .recv_cq = cqs_.at(wanted.recv_cq_handle).simulated(),
            .srq = wanted.is_srq ? srqs_.at(wanted.srq_handle).simulated() : nullptr,
            .cap = {shape.sq_wqe_count, shape.rq_wqe_count, most_entries, most_entries, kLargestWqe},
            .qp_type = ibv_qp_type(wanted.qp_type)};
        ibv_qp* const simulated = ibv_create_qp(domains_.at(wanted.pd_handle).get(), &attributes);
        if (!simulated) return errno;
        add(qps_, wanted.user_handle, simulated, shape);
        return respond(
            wanted.response,
            ib_uverbs_create_qp_resp{last_handle_, simulated->qp_num, wanted.max_send_wr, wanted.max_recv_wr,
                                     wanted.max_send_sge, wanted.max_recv_sge, wanted.max_inline_data},
            mlx5_ib_create_qp_resp{.bfreg_index = kSharedBlueFlameRegister});
    }

    int modify_qp(Command command) {
        const auto wanted = take<ib_uverbs_modify_qp>(command);
        ibv_qp_attr attributes{
            .qp_state = ibv_qp_state(wanted.qp_state),
            .path_mtu = ibv_mtu(wanted.path_mtu),
            .rq_psn = wanted.rq_psn,
            .sq_psn = wanted.sq_psn,
            .dest_qp_num = wanted.dest_qp_num,
            .qp_access_flags = wanted.qp_access_flags,
            .ah_attr = {.dlid = wanted.dest.dlid, .sl = wanted.dest.sl, .port_num = wanted.dest.port_num},
            .max_rd_atomic = wanted.max_rd_atomic,
            .max_dest_rd_atomic = wanted.max_dest_rd_atomic,
            .min_rnr_timer = wanted.min_rnr_timer,
            .port_num = wanted.port_num,
            .timeout = wanted.timeout,
            .retry_cnt = wanted.retry_cnt,
            .rnr_retry = wanted.rnr_retry};
        return ibv_modify_qp(qps_.at(wanted.qp_handle).simulated(), &attributes, int(wanted.attr_mask));
    }

    int query_qp(Command command) {
        const auto query = take<ib_uverbs_query_qp>(command);
        ibv_qp_attr from{};
        ibv_qp_init_attr unused{};
        ibv_qp* const simulated = qps_.at(query.qp_handle).simulated();
        if (const int error = ibv_query_qp(simulated, &from, int(query.attr_mask), &unused)) return error;
        return respond(query.response, ib_uverbs_query_qp_resp{.rq_psn = from.rq_psn,
                                                               .sq_psn = from.sq_psn,
                                                               .dest_qp_num = from.dest_qp_num,
                                                               .qp_state = uint8_t(from.qp_state),
                                                               .cur_qp_state = uint8_t(from.qp_state),
                                                               .path_mtu = uint8_t(from.path_mtu)});
    }

    int destroy_qp(Command command) {
        const auto named = take<ib_uverbs_destroy_qp>(command);
        return respond(named.response,
                       ib_uverbs_destroy_qp_resp{qps_.extract(named.qp_handle).mapped().events_reported});
    }

    // Closing the file destroys them in reverse order.
    std::shared_ptr<ibv_context> context_;
    std::map<uint32_t, Handle<ibv_pd, ibv_dealloc_pd>> domains_;
    std::map<uint32_t, Handle<ibv_mr, ibv_dereg_mr>> regions_;
    std::map<uint32_t, Cq> cqs_;
    std::map<uint32_t, Srq> srqs_;
    std::map<uint32_t, Qp> qps_;
    uint32_t last_handle_ = 0;
};

} // namespace

int open_uverbs(int adapter) {
    ibv_context* const context = ibv_open_device(&sim::adapter_at(adapter));
    if (!context) return -1;
    auto file = std::make_shared<Uverbs>(context);
    const int fd = memfd_create("uverbs", MFD_CLOEXEC);
    if (fd >= 0 && ftruncate(fd, kDoorbellSpace) != 0)
        sim::violation("mlx5-model", "no room for doorbell pages");
    return install(fd, std::move(file));
}

} // namespace ibx::mlx5_model
