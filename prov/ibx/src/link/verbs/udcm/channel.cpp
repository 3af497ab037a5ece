#include "link/verbs/udcm/channel.h"

#include "link/verbs/cm/reaper.h"
#include "link/verbs/udcm/manager.h"
#include "support/failure.h"

namespace ibx::verbs::udcm {
namespace {

using Lock = Manager::Lock;

class UdChannel final : public EventChannel {
public:
    UdChannel(const Port& port, const Settings& settings)
        : manager(Manager::of(port, settings)), service_level(settings.service_level) {}

    CmId create_id(void* context, Service service) override;
    CmId id_of_request(const CmEvent& request) override;

    std::optional<CmEvent> next() noexcept override {
        const Lock lock;
        if (inbox.exchanges.empty()) return std::nullopt;
        return inbox.exchanges.front().take_event();
    }

    int fd() const override { return inbox.event.fd(); }

    void report(Statistics& statistics) const override {
        const Transport::Counts counts = (Lock(), manager->transport().counts);
        statistics.add("cm_datagrams", counts.sent);
        statistics.add("cm_resends", counts.resent);
        statistics.add("cm_drops", counts.dropped);
    }

    const std::shared_ptr<Manager> manager;
    const std::optional<size_t> service_level;
    Inbox inbox;
};

bool succeeds_or_is_reset(bool success) {
    if (!success) errno = ECONNRESET;
    return success;
}

class UdId final : public Id {
public:
    UdId(UdChannel& channel, void* context, Service service, Exchange* exchange = nullptr) noexcept
        : channel_(std::static_pointer_cast<UdChannel>(channel.shared_from_this())),
          context_(context),
          service_(service),
          exchange_(exchange) {}

    // A listener for datagrams takes the number of one for connections, which holds it for both.
    bool bind(const Address& address) override {
        const Lock lock;
        if (service_ == Service::datagram) {
            bound_ = address;
            return true;
        }
        std::tie(bound_, reservation_) = manager().claim(address);
        if (!reservation_) errno = EADDRINUSE;
        return bool(reservation_);
    }

    bool listen(int backlog) override {
        const Lock lock;
        listens_ = manager().listen(
            service_, {bound_, &channel_->inbox, size_t(backlog), channel_->service_level, type_of_service_});
        if (!listens_) errno = EADDRINUSE;
        return listens_;
    }

    void set_type_of_service(std::optional<size_t> type_of_service) override {
        type_of_service_ = type_of_service;
    }

    bool resolve_address(const Address& local, const Address& remote) override {
        const TrafficClass traffic_class{uint8_t(channel_->service_level.value_or(0)),
                                         uint8_t(type_of_service_.value_or(0))};
        const Lock lock;
        exchange_ = &manager().dial(service_, local, remote, traffic_class);
        exchange_->report_to(channel_->inbox, context_);
        return true;
    }

    void resolve_route(const Port&, std::optional<size_t>) override {
        const Lock lock;
        exchange_->resolve_route();
    }

    void connect(rdma_conn_param parameters) override {
        const Lock lock;
        exchange_->connect(parameters);
    }

    bool is_held_by_peer() const noexcept override {
        const Lock lock;
        return exchange_ && exchange_->is_held_by_peer();
    }

    bool establish() noexcept override { return succeeds_or_is_reset((Lock(), exchange_->establish())); }

    void move_to(const SharedChannel& channel, void* context) override {
        std::shared_ptr<UdChannel> target = std::dynamic_pointer_cast<UdChannel>(channel);
        if (!target || target->manager != channel_->manager) {
            fail(FI_EINVAL,
                 "the request came through another port, partition or connection manager than the "
                 "domain's; open the domain from the request's fi_info, with the same settings");
        }
        channel_.swap(target);
        const Lock lock;
        exchange_->report_to(channel_->inbox, context);
    }

    bool accept(rdma_conn_param parameters) noexcept override {
        return succeeds_or_is_reset((Lock(), exchange_->accept(parameters)));
    }

    void reject(const Handshake& handshake) noexcept override {
        const Lock lock;
        exchange_->reject(handshake, kRejectedByConsumer);
    }

    bool qp_attributes(ibv_qp_attr& attributes, int& mask) noexcept override {
        return succeeds_or_is_reset((Lock(), exchange_->qp_attributes(attributes, mask)));
    }

    void disconnect() noexcept override {
        const Lock lock;
        exchange_->disconnect();
    }

    // An exchange's addresses never change, so these need no lock.
    Address local_address() const noexcept override { return exchange_ ? exchange_->own().source : bound_; }
    Address remote_address() const noexcept override {
        return exchange_ ? exchange_->own().destination : Address();
    }
    std::string_view adapter_name() const noexcept override { return manager().transport().port.device; }
    unsigned port_number() const noexcept override { return manager().transport().port.number; }
    const void* handle() const noexcept override { return exchange_; }

    void destroy_with_id(std::shared_ptr<ibv_qp> qp) noexcept override {
        qp_.reset(new (std::nothrow) IdResources);
        if (qp_) qp_->qp = std::move(qp);
    }

    void release() noexcept override {
        {
            const Lock lock;
            if (exchange_) manager().release(*exchange_);
            if (listens_) manager().stop_listening(service_, bound_.port());
        }
        delete this;
    }

private:
    Manager& manager() const { return *channel_->manager; }

    std::shared_ptr<UdChannel> channel_;
    void* const context_;
    const Service service_;
    Exchange* exchange_;
    std::optional<size_t> type_of_service_;
    Address bound_;
    UniqueFd reservation_;
    Handle<IdResources, reap> qp_;
    bool listens_ = false;
};

CmId UdChannel::create_id(void* context, Service service) { return CmId(new UdId(*this, context, service)); }

CmId UdChannel::id_of_request(const CmEvent& request) try {
    return CmId(new UdId(*this, nullptr, request.service, static_cast<Exchange*>(request.id)));
} catch (const std::bad_alloc&) {
    const Lock lock;
    manager->release(*static_cast<Exchange*>(request.id));
    throw;
}

} // namespace

SharedChannel open_channel(const Port& port, const Settings& settings) {
    return std::make_shared<UdChannel>(port, settings);
}

} // namespace ibx::verbs::udcm
