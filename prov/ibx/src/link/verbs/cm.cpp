#include "link/verbs/cm.h"

#include "link/verbs/cm/path_cache.h"
#include "link/verbs/cm/reaper.h"
#include "link/verbs/contexts.h"
#include "link/verbs/fork_guard.h"
#include "link/verbs/udcm/channel.h"
#include "support/failure.h"
#include "support/threads/fork.h"
#include "support/threads/signals.h"

namespace ibx::verbs {
namespace {

constexpr int kResolveMilliseconds = 2000;

class RdmaChannel final : public EventChannel {
public:
    RdmaChannel() {
        ForkGuard::require_clean_fork();
        const ForkGuard guard;
        channel_.reset(rdma_create_event_channel());
        if (const int code = errno; !channel_ && (code == ENOENT || code == ENODEV || code == EACCES))
            fail(code, "opening /dev/infiniband/rdma_cm: ", std::strerror(code), "; run ibx_info --check");
        checked(channel_.get(), "opening /dev/infiniband/rdma_cm");
        adopt_descriptor(fd());
    }

    ~RdmaChannel() override { close_in_children(fd(), false); }

    CmId create_id(void* context, Service service) override;
    CmId id_of_request(const CmEvent& request) override;
    std::optional<CmEvent> next() noexcept override;
    int fd() const override { return channel_->fd; }
    rdma_event_channel* get() const { return channel_.get(); }

private:
    Handle<rdma_event_channel, rdma_destroy_event_channel> channel_;
};

// Letting go never blocks, so the kernel's id lives on for a moment.
class RdmaId final : public Id {
public:
    explicit RdmaId(SharedChannel channel) { held_->channel = std::move(channel); }

    rdma_cm_id*& id() const { return held_->id; }

    bool bind(const Address& address) override {
        const ForkGuard guard;
        return rdma_bind_addr(id(), const_cast<sockaddr*>(address.get())) == 0;
    }

    bool listen(int backlog) override { return rdma_listen(id(), backlog) == 0; }

    void set_type_of_service(std::optional<size_t> type_of_service) override {
        if (!type_of_service) return;
        auto value = uint8_t(*type_of_service);
        checked(rdma_set_option(id(), RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &value, sizeof value),
                "applying FI_IBX_TOS");
    }

    bool resolve_address(const Address& local, const Address& remote) override {
        if (remote.locator()) {
            fail(FI_EADDRNOTAVAIL,
                 "it connects without rdma_cm and this process with it; set FI_IBX_RDMA_CM=0 for the whole "
                 "job");
        }
        return rdma_resolve_addr(id(), const_cast<sockaddr*>(local.get()),
                                 const_cast<sockaddr*>(remote.get()), kResolveMilliseconds) == 0;
    }

    void resolve_route(const Port& port, std::optional<size_t> type_of_service) override {
        if (port.transport == "InfiniBand") {
            path_request_ = std::make_unique<PathRequest>(id(), type_of_service, kResolveMilliseconds);
        } else {
            checked(rdma_resolve_route(id(), kResolveMilliseconds), "resolving a route");
        }
    }

    void note_event(const CmEvent& event) noexcept override {
        if (path_request_ && path_request_->on_event(event.type, event.status)) path_request_.reset();
    }

    bool doubts_refusal() const noexcept override { return path_request_ && path_request_->doubts_refusal(); }

    void connect(rdma_conn_param parameters) override {
        const NoSigpipe no_sigpipe;
        checked(rdma_connect(id(), &parameters), "sending a connection request");
    }

    bool establish() noexcept override { return rdma_establish(id()) == 0; }

    void move_to(const SharedChannel& channel, void* context) override {
        const auto* target = dynamic_cast<const RdmaChannel*>(channel.get());
        if (!target) fail(FI_EINVAL, "the request came through rdma_cm, which its domain does not use");
        checked(rdma_migrate_id(id(), target->get()), "moving a connection request to its domain");
        held_->channel = channel;
        id()->context = context;
    }

    bool accept(rdma_conn_param parameters) noexcept override {
        const NoSigpipe no_sigpipe;
        return rdma_accept(id(), &parameters) == 0;
    }

    void reject(const Handshake& handshake) noexcept override {
        const NoSigpipe no_sigpipe;
        rdma_reject(id(), handshake.data(), handshake.size());
    }

    bool qp_attributes(ibv_qp_attr& attributes, int& mask) noexcept override {
        return rdma_init_qp_attr(id(), &attributes, &mask) == 0;
    }

    void disconnect() noexcept override { rdma_disconnect(id()); }

    Address local_address() const noexcept override { return address_in(rdma_get_local_addr(id())); }
    Address remote_address() const noexcept override { return address_in(rdma_get_peer_addr(id())); }

    std::string_view adapter_name() const noexcept override {
        return id()->verbs ? ibv_get_device_name(id()->verbs->device) : "";
    }

    unsigned port_number() const noexcept override { return id()->port_num; }

    bool is_on_iwarp() const noexcept override {
        return id()->verbs && id()->verbs->device->transport_type == IBV_TRANSPORT_IWARP;
    }

    const void* handle() const noexcept override { return id(); }
    void destroy_with_id(std::shared_ptr<ibv_qp> qp) noexcept override { held_->qp = std::move(qp); }

    void release() noexcept override {
        if (id()) id()->context = nullptr;
        delete this;
    }

    void destroy_now() noexcept override {
        delete held_.release();
        delete this;
    }

private:
    static Address address_in(const sockaddr* address) { return Address::from(address).value_or(Address()); }

    Handle<IdResources, reap> held_{new IdResources};
    std::unique_ptr<PathRequest> path_request_;
};

CmId RdmaChannel::create_id(void* context, Service service) {
    std::unique_ptr<RdmaId, IdReleaser> made(new RdmaId(shared_from_this()));
    const ForkGuard guard;
    const rdma_port_space space = service == Service::datagram ? RDMA_PS_UDP : RDMA_PS_TCP;
    checked(rdma_create_id(get(), &made->id(), context, space), "creating an rdma_cm id");
    return made;
}

CmId RdmaChannel::id_of_request(const CmEvent& request) {
    IdResources unless_memory_runs_out;
    unless_memory_runs_out.id = static_cast<rdma_cm_id*>(request.id);
    std::unique_ptr<RdmaId, IdReleaser> owner(new RdmaId(shared_from_this()));
    owner->id() = std::exchange(unless_memory_runs_out.id, nullptr);
    return owner;
}

std::optional<CmEvent> RdmaChannel::next() noexcept {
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

} // namespace

SharedChannel open_rdma_cm_channel() { return std::make_shared<RdmaChannel>(); }

SharedChannel open_channel(const Port& port, const Settings& settings) {
    if (!port.uses_rdma_cm) return udcm::open_channel(port, settings);
    if (settings.pkey || settings.gid_index) {
        fail(FI_EINVAL, settings.pkey ? "FI_IBX_PKEY" : "FI_IBX_GID_INDEX", " cannot apply to ",
             domain_name(port),
             ", because rdma_cm takes that from the IP interface; name the interface in FI_IBX_DEVICES, or "
             "set "
             "FI_IBX_RDMA_CM=0");
    }
    return open_rdma_cm_channel();
}

} // namespace ibx::verbs
