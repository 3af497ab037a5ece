#include "link/verbs/cm.h"

#include "link/verbs/contexts.h"
#include "link/verbs/fork_guard.h"
#include "support/failure.h"
#include "support/threads/fork.h"

namespace ibx::verbs {
namespace {

constexpr int kResolveMilliseconds = 2000;

} // namespace

EventChannel::EventChannel() {
    ForkGuard::require_clean_fork();
    const ForkGuard guard;
    channel_.reset(rdma_create_event_channel());
    if (const int code = errno; !channel_ && (code == ENOENT || code == ENODEV || code == EACCES))
        fail(code, "opening /dev/infiniband/rdma_cm: ", std::strerror(code), "; run ibx_info --check");
    checked(channel_.get(), "opening /dev/infiniband/rdma_cm");
    adopt_descriptor(fd());
}

EventChannel::~EventChannel() { close_in_children(fd(), false); }

std::optional<CmEvent> EventChannel::next() const noexcept {
    const ForkGuard guard;
    rdma_cm_event* event = nullptr;
    if (rdma_get_cm_event(channel_.get(), &event) != 0) return std::nullopt;
    const auto handshake_in = [](const auto& parameters) {
        return Handshake({static_cast<const std::byte*>(parameters.private_data),
                          parameters.private_data ? parameters.private_data_len : size_t{0}});
    };
    CmEvent copy{event->event, event->status, event->id, event->id->context};
    if (event->id->ps == RDMA_PS_UDP) {
        copy.handshake = handshake_in(event->param.ud);
        copy.service = Service::datagram;
        copy.path = event->param.ud.ah_attr;
        copy.qp_num = event->param.ud.qp_num;
    } else {
        copy.handshake = handshake_in(event->param.conn);
        copy.responder_resources = event->param.conn.responder_resources;
        copy.initiator_depth = event->param.conn.initiator_depth;
    }
    rdma_ack_cm_event(event);
    return copy;
}

CmId::CmId(const SharedChannel& channel, void* context, Service service) : held_(new IdResources) {
    held_->channel = channel;
    const ForkGuard guard;
    const rdma_port_space space = service == Service::datagram ? RDMA_PS_UDP : RDMA_PS_TCP;
    checked(rdma_create_id(channel->get(), &held_->id, context, space), "creating an rdma_cm id");
}

CmId CmId::of_request(const SharedChannel& channel, rdma_cm_id* id) {
    IdResources unless_memory_runs_out;
    unless_memory_runs_out.id = id;
    CmId owner;
    owner.held_.reset(new IdResources);
    owner.held_->channel = channel;
    owner.held_->id = std::exchange(unless_memory_runs_out.id, nullptr);
    return owner;
}

bool CmId::bind(const Address& address) const noexcept {
    const ForkGuard guard;
    return rdma_bind_addr(get(), const_cast<sockaddr*>(address.get())) == 0;
}

bool CmId::resolve_address(const Address& local, const Address& remote) const noexcept {
    return rdma_resolve_addr(get(), const_cast<sockaddr*>(local.get()), const_cast<sockaddr*>(remote.get()),
                             kResolveMilliseconds) == 0;
}

void CmId::resolve_route(const Port& port, std::optional<size_t> type_of_service) {
    if (port.transport == "InfiniBand") {
        path_request_ = std::make_unique<PathRequest>(get(), type_of_service, kResolveMilliseconds);
    } else {
        checked(rdma_resolve_route(get(), kResolveMilliseconds), "resolving a route");
    }
}

void CmId::note_event(const CmEvent& event) noexcept {
    if (path_request_ && path_request_->on_event(event.type, event.status)) path_request_.reset();
}

void CmId::move_to(const SharedChannel& channel) {
    checked(rdma_migrate_id(get(), channel->get()), "moving a connection request to its domain");
    held_->channel = channel;
}

std::string_view adapter_name_of(const CmId& id) {
    return id->verbs ? ibv_get_device_name(id->verbs->device) : "";
}

void set_type_of_service(rdma_cm_id* id, std::optional<size_t> type_of_service) {
    if (!type_of_service) return;
    auto value = uint8_t(*type_of_service);
    checked(rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &value, sizeof value),
            "applying FI_IBX_TOS");
}

void send_reject(rdma_cm_id* id, Bytes greeting, unsigned window) noexcept {
    const Handshake handshake(window, greeting);
    rdma_reject(id, handshake.data(), handshake.size());
}

Address local_address_of(rdma_cm_id* id) {
    return Address::from(rdma_get_local_addr(id)).value_or(Address());
}

Address remote_address_of(rdma_cm_id* id) {
    return Address::from(rdma_get_peer_addr(id)).value_or(Address());
}

} // namespace ibx::verbs
