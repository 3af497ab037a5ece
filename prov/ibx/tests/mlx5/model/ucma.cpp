// The kernel's side of /dev/infiniband/rdma_cm, on the simulated adapter's connection manager.
#include "mlx5/model/queues.h"
#include "sim/cm_id.h"

#include <linux/in6.h>
#include <rdma/ib_user_sa.h>
#include <rdma/ib_user_verbs.h>

// It has names in common with librdmacm's header.
namespace kernel {
#include <rdma/rdma_user_cm.h>
}

namespace ibx::mlx5_model {
namespace {

using namespace kernel;
using Request = std::span<const std::byte>;

// It is the context of its id in the simulated adapter. Its user handle is 0 until a request is accepted.
struct Id : Subject {
    Handle<rdma_cm_id, rdma_destroy_id> simulated;
};

// By their numbers in the simulated adapter.
using Ids = std::map<uint32_t, Id>;

int error_of(int result) { return result == 0 ? 0 : errno; }

sockaddr* address_in(sockaddr_in6& address) { return reinterpret_cast<sockaddr*>(&address); }

rdma_conn_param parameters_in(const rdma_ucm_conn_param& from) {
    return {from.private_data, from.private_data_len, from.responder_resources, from.initiator_depth,
            from.flow_control, from.retry_count,      from.rnr_retry_count,     from.srq,
            from.qp_num};
}

rdma_ucm_conn_param parameters_of(const rdma_conn_param& from) {
    rdma_ucm_conn_param to{.qp_num = from.qp_num,
                           .private_data_len = from.private_data_len,
                           .srq = from.srq,
                           .responder_resources = from.responder_resources,
                           .initiator_depth = from.initiator_depth,
                           .retry_count = from.retry_count,
                           .rnr_retry_count = from.rnr_retry_count};
    std::copy_n(static_cast<const uint8_t*>(from.private_data), from.private_data_len, to.private_data);
    return to;
}

// The GIDs and the P_Key are known before the route is.
ib_user_path_rec path_of(const sim::CmId& id) {
    const ibv_sa_path_rec& from = id.path_record;
    const rdma_ib_addr& ends = id.route.addr.addr.ibaddr;
    ib_user_path_rec to{.dlid = from.dlid,
                        .slid = from.slid,
                        .reversible = uint32_t(from.reversible),
                        .mtu = from.mtu,
                        .pkey = ends.pkey,
                        .traffic_class = from.traffic_class,
                        .mtu_selector = from.mtu_selector,
                        .rate_selector = from.rate_selector,
                        .rate = from.rate,
                        .packet_life_time_selector = from.packet_life_time_selector,
                        .packet_life_time = from.packet_life_time};
    std::ranges::copy(ends.dgid.raw, to.dgid);
    std::ranges::copy(ends.sgid.raw, to.sgid);
    return to;
}

class Ucma final : public File {
public:
    explicit Ucma(rdma_event_channel* channel) : channel_(channel) {}

    // Without the commands for InfiniBand's own addresses, librdmacm makes do with these.
    int write(Request request) override {
        static const auto& kCommands = *new std::map<uint32_t, int (Ucma::*)(Request)>{
            {RDMA_USER_CM_CMD_CREATE_ID, &Ucma::create_id},
            {RDMA_USER_CM_CMD_DESTROY_ID, &Ucma::destroy_id},
            {RDMA_USER_CM_CMD_MIGRATE_ID, &Ucma::migrate_id},
            {RDMA_USER_CM_CMD_SET_OPTION, &Ucma::set_option},
            {RDMA_USER_CM_CMD_BIND_IP, &Ucma::bind},
            {RDMA_USER_CM_CMD_RESOLVE_IP, &Ucma::resolve_address},
            {RDMA_USER_CM_CMD_RESOLVE_ROUTE, &Ucma::resolve_route},
            {RDMA_USER_CM_CMD_QUERY_ROUTE, &Ucma::query_route},
            {RDMA_USER_CM_CMD_INIT_QP_ATTR, &Ucma::init_qp_attr},
            {RDMA_USER_CM_CMD_LISTEN, &Ucma::listen},
            {RDMA_USER_CM_CMD_CONNECT, &Ucma::connect},
            {RDMA_USER_CM_CMD_ACCEPT, &Ucma::accept},
            {RDMA_USER_CM_CMD_REJECT, &Ucma::reject},
            {RDMA_USER_CM_CMD_DISCONNECT, &Ucma::disconnect},
            {RDMA_USER_CM_CMD_GET_EVENT, &Ucma::get_event}};
        const auto header = take<rdma_ucm_cmd_hdr>(request);
        response_size_ = header.out;
        const auto found = kCommands.find(header.cmd);
        return found == kCommands.end() ? ENOSYS : (this->*found->second)(request);
    }

private:
    rdma_cm_id* id(uint32_t number) const { return ids_.at(number).simulated.get(); }

    int respond(uint64_t address, const auto& response) const {
        std::memcpy(pointer_to<void>(address), &response, std::min(response_size_, sizeof response));
        return 0;
    }

    uint32_t adopt(rdma_cm_id* simulated, uint64_t user_handle) {
        const uint32_t number = sim::id_of(simulated).number;
        Id& added = ids_[number];
        added.user_handle = user_handle;
        added.simulated.reset(simulated);
        simulated->context = &added;
        return number;
    }

    int create_id(Request request) {
        const auto wanted = take<rdma_ucm_create_id>(request);
        if (wanted.ps != uint16_t(::RDMA_PS_TCP)) return EINVAL; // the model has no datagrams
        rdma_cm_id* simulated = nullptr;
        if (rdma_create_id(channel_.get(), &simulated, nullptr, rdma_port_space(wanted.ps)) != 0)
            return errno;
        return respond(wanted.response, rdma_ucm_create_id_resp{adopt(simulated, wanted.uid)});
    }

    int destroy_id(Request request) {
        const auto named = take<rdma_ucm_destroy_id>(request);
        const auto destroyed = ids_.extract(named.id);
        if (!destroyed) return ENOENT;
        return respond(named.response, rdma_ucm_destroy_id_resp{destroyed.mapped().events_reported});
    }

    int migrate_id(Request request) {
        const auto named = take<rdma_ucm_migrate_id>(request);
        Ids& before = static_cast<Ucma&>(*file_at(int(named.fd))).ids_;
        if (rdma_migrate_id(before.at(named.id).simulated.get(), channel_.get()) != 0) return errno;
        ids_.insert(before.extract(named.id));
        return respond(named.response, rdma_ucm_migrate_resp{ids_.at(named.id).events_reported});
    }

    int set_option(Request request) {
        const auto option = take<rdma_ucm_set_option>(request);
        return error_of(rdma_set_option(id(option.id), int(option.level), int(option.optname),
                                        pointer_to<void>(option.optval), option.optlen));
    }

    int bind(Request request) {
        auto wanted = take<rdma_ucm_bind_ip>(request);
        return error_of(rdma_bind_addr(id(wanted.id), address_in(wanted.addr)));
    }

    int resolve_address(Request request) {
        auto wanted = take<rdma_ucm_resolve_ip>(request);
        sockaddr* const source = wanted.src_addr.sin6_family ? address_in(wanted.src_addr) : nullptr;
        return error_of(
            rdma_resolve_addr(id(wanted.id), source, address_in(wanted.dst_addr), int(wanted.timeout_ms)));
    }

    int resolve_route(Request request) {
        const auto wanted = take<rdma_ucm_resolve_route>(request);
        return error_of(rdma_resolve_route(id(wanted.id), int(wanted.timeout_ms)));
    }

    int query_route(Request request) {
        const auto query = take<rdma_ucm_query>(request);
        const sim::CmId& asked = sim::id_of(id(query.id));
        rdma_ucm_query_route_resp route{.src_addr = asked.route.addr.src_sin6,
                                        .dst_addr = asked.route.addr.dst_sin6,
                                        .num_paths = asked.state >= sim::CmId::State::route_resolved,
                                        .port_num = asked.port_num,
                                        .ibdev_index = ~0U};
        if (asked.verbs) route.node_guid = htobe64(sim::adapter_of(asked.verbs).index + 1);
        route.ib_route[0] = path_of(asked);
        return respond(query.response, route);
    }

    int init_qp_attr(Request request) {
        const auto query = take<rdma_ucm_init_qp_attr>(request);
        ibv_qp_attr from{.qp_state = ibv_qp_state(query.qp_state)};
        int mask = 0;
        if (rdma_init_qp_attr(id(query.id), &from, &mask) != 0) return errno;
        return respond(query.response, ib_uverbs_qp_attr{.qp_attr_mask = uint32_t(mask),
                                                         .qp_state = from.qp_state,
                                                         .path_mtu = from.path_mtu,
                                                         .rq_psn = from.rq_psn,
                                                         .sq_psn = from.sq_psn,
                                                         .dest_qp_num = from.dest_qp_num,
                                                         .ah_attr = {.dlid = from.ah_attr.dlid,
                                                                     .sl = from.ah_attr.sl,
                                                                     .port_num = from.ah_attr.port_num},
                                                         .max_rd_atomic = from.max_rd_atomic,
                                                         .max_dest_rd_atomic = from.max_dest_rd_atomic,
                                                         .port_num = from.port_num,
                                                         .rnr_retry = from.rnr_retry});
    }

    int listen(Request request) {
        const auto wanted = take<rdma_ucm_listen>(request);
        return error_of(rdma_listen(id(wanted.id), int(wanted.backlog)));
    }

    int connect(Request request) {
        const auto wanted = take<rdma_ucm_connect>(request);
        rdma_conn_param parameters = parameters_in(wanted.conn_param);
        return error_of(rdma_connect(id(wanted.id), &parameters));
    }

    // With no parameters, this is the connecting side's last word.
    int accept(Request request) {
        const auto wanted = take<rdma_ucm_accept>(request);
        if (!wanted.conn_param.valid) return error_of(rdma_establish(id(wanted.id)));
        rdma_conn_param parameters = parameters_in(wanted.conn_param);
        if (rdma_accept(id(wanted.id), &parameters) != 0) return errno;
        ids_.at(wanted.id).user_handle = wanted.uid;
        return 0;
    }

    int reject(Request request) {
        const auto wanted = take<rdma_ucm_reject>(request);
        return error_of(rdma_reject(id(wanted.id), wanted.private_data, wanted.private_data_len));
    }

    int disconnect(Request request) {
        return error_of(rdma_disconnect(id(take<rdma_ucm_disconnect>(request).id)));
    }

    // A connection request counts against its listener. Nobody hears of an id that has not been accepted.
    int get_event(Request request) {
        while (is_readable(channel_->fd)) {
            rdma_cm_event* fetched = nullptr;
            if (rdma_get_cm_event(channel_.get(), &fetched) != 0) return errno;
            const Handle<rdma_cm_event, rdma_ack_cm_event> event(fetched);
            Id& owner = *static_cast<Id*>((event->listen_id ? event->listen_id : event->id)->context);
            if (!owner.user_handle) continue;
            ++owner.events_reported;
            return respond(take<rdma_ucm_get_event>(request).response,
                           rdma_ucm_event_resp{
                               .uid = owner.user_handle,
                               .id = event->listen_id ? adopt(event->id, 0) : sim::id_of(event->id).number,
                               .event = event->event,
                               .status = uint32_t(event->status),
                               .param = {.conn = parameters_of(event->param.conn)}});
        }
        return EAGAIN;
    }

    Handle<rdma_event_channel, rdma_destroy_event_channel> channel_;
    Ids ids_;
    size_t response_size_ = 0;
};

} // namespace

int open_rdma_cm() {
    rdma_event_channel* const channel = rdma_create_event_channel();
    return channel ? install_copy(channel->fd, std::make_shared<Ucma>(channel)) : -1;
}

} // namespace ibx::mlx5_model
